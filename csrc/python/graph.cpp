// What accelerate needs to know about the graph. An mx.array is a handle on one of its nodes.
#include <string_view>

#include "csrc/python/module.h"
#include "csrc/rope/lineage.h"

namespace mlx_fused {
namespace {

// The identity of the array that `x` is a pending transpose(0, 2, 1, 3) of, or 0.
uintptr_t identity_before_head_swap(const mx::array& x) {
  if (!x.has_primitive() || x.primitive().name() != std::string_view("Transpose")) {
    return 0;
  }
  const bool swaps =
      static_cast<const mx::Transpose&>(x.primitive()).state() == std::vector{0, 2, 1, 3};
  return swaps ? x.inputs()[0].id() : 0;
}

}  // namespace

void define_graph(nanobind::module_& module) {
  module.def("is_tracing", is_tracing);
  module.def("handle", [](const mx::array& x) { return x; });
  module.def("identity", [](const mx::array& x) { return x.id(); });
  module.def("identity_before_head_swap", identity_before_head_swap);
  module.def(
      "rebind", [](mx::array& handle, const mx::array& x) { handle.overwrite_descriptor(x); });
}

}  // namespace mlx_fused
