// Plans and makes the experts' launches.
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

void launch_linear(
    Backend& backend,
    const Inputs& inputs,
    const NormSettings& norm,
    const Arrays& outputs,
    mx::Stream stream);

}  // namespace mlx_fused::experts
