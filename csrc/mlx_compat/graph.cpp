#include "csrc/mlx_compat/graph.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "mlx/fast_primitives.h"

namespace mlx_fused {
namespace {

// Some names go on, as "View float32" and "Scatter Sum" do.
bool is_one_of(const mx::array& x, std::span<const std::string_view> names) {
  const std::string_view name = x.primitive().name();
  return std::ranges::find(names, name.substr(0, name.find(' '))) != names.end();
}

// Where the update of a 4-D array begins on one axis, if it has no gaps and covers the other axes.
std::optional<int> start_of_update(const mx::array& x, std::string_view name, int axis) {
  if (x.ndim() != 4 || !is_pending(x) || !is_named(x, name)) {
    return std::nullopt;
  }
  const auto [reduction, start, stop, strides] =
      static_cast<const mx::SliceUpdate&>(x.primitive()).state();
  for (int i = 0; i < 4; ++i) {
    const int size = x.inputs()[1].shape(i);
    if (i == axis ? strides[i] != 1 && size > 1 : size != x.shape(i) || strides[i] != 1) {
      return std::nullopt;
    }
  }
  return start[axis];
}

}  // namespace

bool is_tracing() {
  // MLX does not export the flag, but an array marked as a tracer counts as one only in a trace.
  static const mx::array& probe = *[] {
    auto* array = new mx::array({}, mx::bool_, nullptr, {});
    array->set_tracer(true);
    return array;
  }();
  return probe.is_tracer();
}

const mx::array* buffer_source(const mx::array& x) {
  constexpr std::string_view kViews[] = {
      "AsStrided",    "Contiguous",  "Copy",      "DynamicSliceUpdate",
      "ExpandDims",   "Flatten",     "Reshape",   "Scatter",
      "Slice",        "SliceUpdate", "Split",     "Squeeze",
      "StopGradient", "Transpose",   "Unflatten", "View"};
  if (is_depends(x)) {
    return &x.inputs()[x.sibling_position()];
  }
  return is_one_of(x, kViews) ? &x.inputs()[0] : nullptr;
}

bool is_launch(const mx::array& x) {
  constexpr std::string_view kViews[] = {
      "AsStrided", "Broadcast", "Copy",    "Depends",      "ExpandDims", "Flatten",   "Reshape",
      "Slice",     "Split",     "Squeeze", "StopGradient", "Transpose",  "Unflatten", "View"};
  return !is_one_of(x, kViews);
}

std::optional<int> first_updated_row(const mx::array& x) {
  return start_of_update(x, "SliceUpdate", 2);
}

float float_of(const mx::array& one) {
  return one.dtype() == mx::float32 ? *one.data<float>()
      : one.dtype() == mx::float16  ? float(*one.data<mx::float16_t>())
      : one.dtype() == mx::bfloat16 ? float(*one.data<mx::bfloat16_t>())
                                    : NAN;
}

std::optional<float> broadcast_constant(const mx::array& x) {
  if (!is_pending(x) || !is_named(x, "Broadcast") || !is_constant(x.inputs()[0])) {
    return std::nullopt;
  }
  const float value = float_of(x.inputs()[0]);
  return std::isfinite(value) ? std::optional(value) : std::nullopt;
}

std::optional<std::pair<mx::array, float>> match_gain(const mx::array& x, int count) {
  if (!is_pending(x) || x.inputs().size() != 2) {
    return std::nullopt;
  }
  const bool is_product = is_named(x, "Multiply") && count == x.shape(3);
  const bool is_update =
      start_of_update(x, "SliceUpdate Prod", 3) == 0 && x.inputs()[1].shape(3) == count;
  for (size_t side = 0; side < (is_product ? 2u : is_update); ++side) {
    if (const std::optional<float> gain = broadcast_constant(x.inputs()[1 - side])) {
      return std::pair(x.inputs()[side], *gain);
    }
  }
  return std::nullopt;
}

bool is_pending_transpose(const mx::array& x, const std::vector<int>& axes) {
  return is_pending(x) && is_named(x, "Transpose") &&
      static_cast<const mx::Transpose&>(x.primitive()).state() == axes;
}

bool does_the_same(mx::Primitive& a, mx::Primitive& b) {
  const std::string_view name = a.name();
  if (name != b.name() || a.stream() != b.stream()) {
    return false;
  }
  // These cannot compare themselves. A custom kernel's source holds its template's arguments, and
  // the others have no state.
  if (name == "CustomKernel") {
    using Kernel = mx::fast::CustomKernel;
    return std::get<1>(static_cast<const Kernel&>(a).state()) ==
        std::get<1>(static_cast<const Kernel&>(b).state());
  }
  return &a == &b || name == "Depends" || name == "Expm1" || name == "Log1p" || a.is_equivalent(b);
}

bool same_graph(const mx::array& a, const mx::array& b) {
  if (a.id() == b.id()) {
    return true;
  }
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) {
    return false;
  }
  if (is_constant(a) && is_constant(b)) {
    return std::memcmp(a.data<char>(), b.data<char>(), a.nbytes()) == 0;
  }
  return is_pending(a) && is_pending(b) && is_named(a, b.primitive().name()) &&
      a.primitive().stream() == b.primitive().stream() &&
      a.primitive().is_equivalent(b.primitive()) &&
      std::ranges::equal(a.inputs(), b.inputs(), same_graph);
}

}  // namespace mlx_fused
