// Helpers for mx.vmap. An axis of -1 means that an input is not mapped.
#pragma once

#include <functional>

#include "csrc/core/primitive.h"
#include "mlx/ops.h"

namespace mlx_fused {

using Mapped = std::pair<Arrays, std::vector<int>>;

inline int batch_size(const Arrays& inputs, const std::vector<int>& axes) {
  const auto mapped = std::find_if(axes.begin(), axes.end(), [](int axis) { return axis >= 0; });
  return inputs.at(mapped - axes.begin()).shape(*mapped);
}

// `x` with the mapped axis first, which repeats it if it is not mapped.
inline mx::array batch_first(const mx::array& x, int axis, int size, mx::Stream s) {
  if (axis >= 0) {
    return mx::moveaxis(x, axis, 0, s);
  }
  mx::Shape shape = x.shape();
  shape.insert(shape.begin(), size);
  return mx::broadcast_to(x, shape, s);
}

// One call for each index, for inputs that a kernel has no batch axis for.
inline Mapped map_by_loop(
    const std::function<Arrays(const Arrays&)>& op,
    const Arrays& inputs,
    const std::vector<int>& axes,
    mx::Stream s) {
  std::vector<Arrays> results;
  for (int index = 0; index < batch_size(inputs, axes); ++index) {
    Arrays one = inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (axes[i] >= 0) {
        one[i] = mx::take(inputs[i], index, axes[i], s);
      }
    }
    const Arrays outputs = op(one);
    results.resize(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      results[i].push_back(outputs[i]);
    }
  }
  Arrays stacked;
  for (const Arrays& parts : results) {
    stacked.push_back(mx::stack(parts, 0, s));
  }
  return {stacked, std::vector<int>(stacked.size(), 0)};
}

}  // namespace mlx_fused
