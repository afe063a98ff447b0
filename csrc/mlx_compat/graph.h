// Reads MLX's graph of pending arrays.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "mlx/primitives.h"

namespace mlx_fused {

namespace mx = mlx::core;

inline bool is_pending(const mx::array& x) {
  return x.has_primitive() && x.status() == mx::array::unscheduled;
}

// An array with no value. MLX refuses to evaluate anything that depends on one.
inline mx::array placeholder(mx::Shape shape, mx::Dtype dtype) {
  return {std::move(shape), dtype, nullptr, {}};
}
inline bool is_placeholder(const mx::array& x) {
  return !x.has_primitive() && x.status() == mx::array::unscheduled;
}

inline bool is_constant(const mx::array& x) { return x.ndim() == 0 && x.is_available(); }

// The value of a constant, or NaN if it is no float.
float float_of(const mx::array& one);

// Whether the caller's is the only reference to `x` and to its buffer. A pending node holds its
// inputs, and MLX holds their buffers until its kernel has finished.
inline bool is_unused(const mx::array& x) { return x.is_donatable(); }

// Lets is_unused tell of a pending array too, which otherwise has no buffer to count holders of.
inline void give_empty_buffer(mx::array& x) { x.set_data(mx::allocator::malloc(0)); }

// MLX exports few of its primitives' types, so they are recognised by name.
inline bool is_named(const mx::array& x, std::string_view name) {
  return name == x.primitive().name();
}

// Whether this thread is inside mx.compile, mx.grad, mx.vmap or another transform.
bool is_tracing();

// The input whose buffer `x` may share or take over, or null if its primitive makes a new one.
const mx::array* buffer_source(const mx::array& x);

// Whether `x` is a result of mx.depends, and if so, the arrays that it was made to depend on.
inline bool is_depends(const mx::array& x) { return is_named(x, "Depends"); }
inline std::span<const mx::array> dependencies_of(const mx::array& x) {
  return std::span(x.inputs()).subspan(x.siblings().size() + 1);
}

// Whether `x` is the pending transpose of its one input, to these axes.
bool is_pending_transpose(const mx::array& x, const std::vector<int>& axes);

inline bool is_pending_reshape(const mx::array& x) {
  return is_pending(x) && (is_named(x, "Reshape") || is_named(x, "Unflatten"));
}

// Whether evaluating `x` runs a kernel, and does not only give a view.
bool is_launch(const mx::array& x);

// If `x` is what `cache[..., first : first + count, :] = rows` leaves in a 4-D cache, `first`. Its
// inputs are then the cache and the rows.
std::optional<int> first_updated_row(const mx::array& x);

// The finite number that every element of `x` is, if `x` is the pending broadcast of a constant.
std::optional<float> broadcast_constant(const mx::array& x);

// If the 4-D `x` is an array whose first `count` features are multiplied by a number, by `*` or by
// `at[..., :count].multiply`: those two.
std::optional<std::pair<mx::array, float>> match_gain(const mx::array& x, int count);

// If `x` is the pending sum of its first input and a vector as long as its last axis, that vector.
inline const mx::array* added_bias(const mx::array& x) {
  if (!is_pending(x) || x.inputs().size() != 2 || !is_named(x, "Add")) {
    return nullptr;
  }
  const mx::array& all = x.inputs()[1];
  const bool is_bias = is_pending(all) && is_named(all, "Broadcast") &&
      all.inputs()[0].ndim() == 1 && all.inputs()[0].shape(0) == x.shape(-1);
  return is_bias ? &all.inputs()[0] : nullptr;
}

// Whether `x` is one of the three pending results of mx.quantize in its affine mode.
inline bool is_affine_quantize(const mx::array& x) {
  return is_pending(x) && x.siblings().size() == 2 && x.inputs().size() == 1 &&
      is_named(x, "Quantize");
}

// Whether two primitives give the same for the same inputs and shapes, as far as can be told.
bool does_the_same(mx::Primitive& a, mx::Primitive& b);

// Whether two arrays are computed in the same way from the same arrays and constants.
bool same_graph(const mx::array& a, const mx::array& b);

}  // namespace mlx_fused
