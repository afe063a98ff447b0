// Views of a decoding step's heads that a primitive makes for itself.
//
// Such a step is bound by the host, where a reshape that is a node of the graph costs about a
// quarter of a launch.
#pragma once

#include "csrc/mlx_compat/buffers.h"
#include "csrc/mlx_compat/graph.h"

namespace mlx_fused {

// If the [B, H, 1, D] array `x` is pending, and only rearranges a [B, H * D] or [B, 1, H * D] one,
// that array. Otherwise null.
inline const mx::array* projection_behind(const mx::array& x) {
  static const std::vector kSwapped = {0, 2, 1, 3};
  if (x.ndim() != 4 || x.shape(2) != 1 || !is_pending_transpose(x, kSwapped)) {
    return nullptr;
  }
  const mx::array* found = nullptr;
  for (const mx::array* view = &x.inputs()[0]; is_pending_reshape(*view);) {
    view = &view->inputs()[0];
    if (view->ndim() < 2 || view->shape(0) != x.shape(0) ||
        view->shape(-1) != int64_t(x.shape(1)) * x.shape(3)) {
      break;
    }
    found = view;
  }
  return found;
}

// The [B, H, 1, D] view of such a projection, once it has been evaluated.
inline mx::array split_heads(const mx::array& projection, int heads) {
  const int size = projection.shape(-1) / heads;
  const int64_t feature = projection.strides(-1);
  return view_of(
      projection, {projection.shape(0), heads, 1, size},
      {projection.strides(0), size * feature, size * feature, feature});
}

// [B, H, 1, D] as [B, H, D].
inline mx::array without_token_axis(const mx::array& x) {
  return view_of(
      x, {x.shape(0), x.shape(1), x.shape(3)}, {x.strides(0), x.strides(1), x.strides(3)});
}

}  // namespace mlx_fused
