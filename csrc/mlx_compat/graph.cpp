#include "csrc/mlx_compat/graph.h"

#include <algorithm>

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

}  // namespace mlx_fused
