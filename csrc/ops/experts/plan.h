// Plans and makes the experts' two launches.
#pragma once

#include "csrc/ops/experts/op.h"

namespace mlx_fused::experts {

// `out` is allocated, and not empty.
void launch_experts(
    Backend& backend,
    const Inputs& inputs,
    const Activation& activation,
    const mx::array& out,
    mx::Stream stream);

}  // namespace mlx_fused::experts
