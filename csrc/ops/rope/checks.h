#pragma once

#include "csrc/ops/rope/call.h"

namespace mlx_fused::rope {

constexpr int kMaxHeadSize = 1 << 20;

// Refuses wrong shapes and dtypes. Shapeless compile skips the op, so it calls this again.
void check_call(const RopeCall& call, const RopeArrays& arrays);

}  // namespace mlx_fused::rope
