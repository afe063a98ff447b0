#include "csrc/accelerate/masks.h"

#include <nanobind/stl/optional.h>

#include "csrc/core/arguments.h"
#include "csrc/mlx_compat/graph.h"

namespace mlx_fused {
namespace {

// No node of a causal mask lies deeper.
constexpr int kMaskDepth = 8;

// The padding is the vector that is given three more axes, and the window is the only constant.
void guess(CausalMask& parts, const mx::array& x, int depth) {
  if (is_constant(x) && x.dtype() == mx::int32) {
    parts.window = *x.data<int32_t>();
  } else if (is_pending(x) && depth < kMaskDepth) {
    for (const mx::array& input : x.inputs()) {
      if (x.ndim() == 4 && input.ndim() == 1) {
        parts.padding = input;
      } else {
        guess(parts, input, depth + 1);
      }
    }
  }
}

}  // namespace

std::optional<CausalMask> MaskReader::match(const mx::array& mask) const {
  CausalMask parts;
  guess(parts, mask, 0);
  const int queries = mask.shape(-2);
  const nb::object made =
      make_mask_(queries, mask.shape(-1) - queries, parts.window, nb::none(), parts.padding);
  const mx::array* reference = as_array(made);
  return reference && same_graph(mask, *reference) ? std::optional(parts) : std::nullopt;
}

std::optional<CausalMask> MaskReader::read(nb::handle mask, int sequences, int queries, int keys) {
  if (queries > keys) {
    return std::nullopt;
  }
  const mx::array* x = as_array(mask);
  if (!x) {
    const bool causal = mask.is_none() ? queries == 1
                                       : PyUnicode_Check(mask.ptr()) &&
            PyUnicode_CompareWithASCIIString(mask.ptr(), "causal") == 0;
    return causal ? std::optional(CausalMask()) : std::nullopt;
  }
  if (x->dtype() != mx::bool_ || x->ndim() < 2 || x->shape(-2) != queries || x->shape(-1) != keys ||
      (x->ndim() > 2 && x->shape(0) != sequences)) {
    return std::nullopt;
  }
  for (const Known& one : known_) {
    if (one.node == x->id() && one.handle().is(mask)) {
      return one.meaning;
    }
  }
  Known fresh = {nb::weakref(mask), x->id(), match(*x)};
  std::erase_if(known_, [&](const Known& one) {
    const nb::object handle = one.handle();
    return handle.is_none() || handle.is(mask);
  });
  return known_.emplace_back(std::move(fresh)).meaning;
}

}  // namespace mlx_fused
