// Turns a call into launches. It goes by shapes alone, since the lengths may not be computed yet.
#pragma once

#include "csrc/ops/attention/call.h"
#include "csrc/ops/attention/passes.h"

namespace mlx_fused::attention {

// `arrays` has the outputs too, which are not empty.
Plan plan_attention(const Call& call, const Operands& arrays, const Backend& backend);

}  // namespace mlx_fused::attention
