#pragma once

#include <span>

#include "csrc/core/primitive.h"
#include "csrc/paged/pool.h"

namespace mlx_fused::blocks {

constexpr const char* kOp = "copy_blocks";

// Checks a call and adds it to the graph. Returns the arrays of the pools, in order.
Arrays copy_blocks(
    std::span<const Pool> pools,
    const mx::array& sources,
    const mx::array& targets,
    mx::Stream stream);

}  // namespace mlx_fused::blocks
