// Plans and makes the launch of a gated delta step.
#pragma once

#include "csrc/ops/delta/op.h"

namespace mlx_fused::delta {

// The outputs are allocated, and the first is not empty.
void launch_step(
    Backend& backend,
    const Inputs& inputs,
    const Settings& settings,
    const Arrays& outputs,
    mx::Stream stream);

}  // namespace mlx_fused::delta
