#include "csrc/rope/lineage.h"

#include <algorithm>

#include "csrc/rope/primitive.h"

namespace mlx_fused {
namespace {

// The input whose buffer `x` may take over, or null if it has a new one.
const mx::array* source_of(const mx::array& x) {
  constexpr std::string_view kViews[] = {
      "AsStrided",    "Contiguous",  "Copy",      "DynamicSliceUpdate",
      "ExpandDims",   "Flatten",     "Reshape",   "Scatter",
      "Slice",        "SliceUpdate", "Split",     "Squeeze",
      "StopGradient", "Transpose",   "Unflatten", "View"};
  if (is_named(x, "Depends")) {
    return &x.inputs()[x.sibling_position()];
  }
  const bool view = std::any_of(std::begin(kViews), std::end(kViews), [&](std::string_view name) {
    return is_named(x, name);
  });
  return view ? &x.inputs()[0] : nullptr;
}

bool is_written_pool(const mx::array& x) {
  const auto* rope = dynamic_cast<const RopePrimitive*>(&x.primitive());
  return rope && rope->is_pool(x.sibling_position());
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

bool comes_from_arguments(const mx::array& pool) {
  const mx::array* x = &pool;
  while (x && x->is_tracer() && x->has_primitive() && !is_written_pool(*x)) {
    x = source_of(*x);
  }
  return x && x->is_tracer();
}

void append_dependencies(Arrays& inputs, const mx::array& pool) {
  for (const mx::array* x = &pool; x && is_pending(*x); x = source_of(*x)) {
    if (is_named(*x, "Depends")) {
      inputs.insert(
          inputs.end(), x->inputs().begin() + x->siblings().size() + 1, x->inputs().end());
    }
  }
}

}  // namespace mlx_fused
