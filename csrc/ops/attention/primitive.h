#pragma once

#include "csrc/core/primitive.h"
#include "csrc/ops/attention/call.h"

namespace mlx_fused::attention {

// Checks a call and adds it to the graph. Returns the output, and the lse if the call asks for it.
Arrays paged_attention(const Call& call, const Operands& arrays, mx::Stream stream);

}  // namespace mlx_fused::attention
