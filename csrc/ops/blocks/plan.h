#pragma once

#include "csrc/backend/backend.h"
#include "kernels/blocks/args.h"

namespace mlx_fused::blocks {

struct Plan {
  Args args;
  Grid grid;
  Work work;
};

// For at most kPoolsInLaunch pools, and at least one pair.
Plan plan_copy(
    const mx::array& sources,
    const mx::array& targets,
    std::span<const mx::array> pools,
    const Backend& backend);

}  // namespace mlx_fused::blocks
