#include "csrc/mlx_compat/graph.h"

#include <algorithm>
#include <cstring>

namespace mlx_fused {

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
  // Some names go on, as "View float32" and "Scatter Sum" do.
  std::string_view name = x.primitive().name();
  name = name.substr(0, name.find(' '));
  return std::ranges::find(kViews, name) != std::end(kViews) ? &x.inputs()[0] : nullptr;
}

bool is_pending_transpose(const mx::array& x, const std::vector<int>& axes) {
  return is_pending(x) && is_named(x, "Transpose") &&
      static_cast<const mx::Transpose&>(x.primitive()).state() == axes;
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
      a.primitive().is_equivalent(b.primitive()) &&
      std::ranges::equal(a.inputs(), b.inputs(), same_graph);
}

}  // namespace mlx_fused
