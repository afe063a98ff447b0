// Whether strided arrays share memory. Addresses and strides exist only during evaluation.
#pragma once

#include "csrc/backend/backend.h"

namespace mlx_fused {

// The bytes that an array reaches. It must not be empty.
struct Extent {
  Extent() = default;
  Extent(const mx::array& x, const Backend& backend);

  const mx::array* array = nullptr;
  uintptr_t first = 0;
  uintptr_t last = 0;
};

// Exact for slices and transposes. For strides that defy a short search, both answer true.
bool overlaps_itself(const mx::array& x);
bool overlap(const Extent& a, const Extent& b);

}  // namespace mlx_fused
