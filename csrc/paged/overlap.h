// Refuses pools that share memory. Addresses and strides exist only during evaluation.
#pragma once

#include <functional>

#include "csrc/backend/backend.h"

namespace mlx_fused {

// `arrays` are a call's inputs, or null. Those from `first_pool` on are written in place, so each
// must share no element with itself or with another. That is exact for slices and transposes.
// Strides that defy a short search count as overlapping.
void check_disjoint(
    const char* op,
    std::span<const mx::array* const> arrays,
    size_t first_pool,
    const std::function<std::string(size_t)>& name_of,
    const Backend& backend);

}  // namespace mlx_fused
