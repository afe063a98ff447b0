// Recognises the masks that mlx-lm's caches make, without evaluating them.
#pragma once

#include <nanobind/stl/optional.h>

#include "csrc/accelerate/step.h"

namespace mlx_fused {

// What a causal mask hides beside the future.
struct CausalMask {
  std::optional<int64_t> window;
  std::optional<mx::array> padding;  // [sequences]: so many first keys of each.

  // The padding is the vector that is given three more axes, and the window is the only constant.
  // No node of a causal mask lies deeper than `depth`.
  void guess_from(const mx::array& x, int depth = 8) {
    if (is_constant(x) && x.dtype() == mx::int32) {
      window = *x.data<int32_t>();
    } else if (is_pending(x) && depth > 0) {
      for (const mx::array& input : x.inputs()) {
        if (x.ndim() == 4 && input.ndim() == 1) {
          padding = input;
        } else {
          guess_from(input, depth - 1);
        }
      }
    }
  }
};

// The mask has to be built just as mlx-lm's own function builds one. A patch of that function might
// hide other keys than its arguments say.
inline std::optional<CausalMask> match_mask(const mx::array& mask) {
  const nb::object make = nb::module_::import_("mlx_fused._patches")
                              .attr("original")("mlx_lm.models.base", "create_causal_mask");
  if (make.is_none()) {
    return std::nullopt;
  }
  CausalMask parts;
  parts.guess_from(mask);
  const int queries = mask.shape(-2), history = mask.shape(-1) - queries;
  const nb::object made = make(queries, history, parts.window, nb::none(), parts.padding);
  return same_graph(mask, *as_array(made)) ? std::optional(parts) : std::nullopt;
}

// Nothing, unless this is a causal mask for these sizes.
inline std::optional<CausalMask> read_mask(
    Step& step, nb::handle mask, int sequences, int queries, int keys) {
  const mx::array* x = as_array(mask);
  if (!x) {
    const bool is_causal = mask.is_none()
        ? queries == 1
        : nb::isinstance<nb::str>(mask) && mask.equal(nb::str("causal"));
    return is_causal ? std::optional(CausalMask()) : std::nullopt;
  }
  if (x->dtype() != mx::bool_ || x->ndim() < 2 || x->shape(-2) != queries || x->shape(-1) != keys ||
      (x->ndim() > 2 && x->shape(0) != sequences)) {
    return std::nullopt;
  }
  // The layers share a few masks, so each is matched once.
  auto& known = step.memo<std::vector<std::pair<mx::array, std::optional<CausalMask>>>>();
  for (const auto& [one, meaning] : known) {
    if (one.id() == x->id()) {
      return meaning;
    }
  }
  return known.emplace_back(*x, match_mask(*x)).second;
}

}  // namespace mlx_fused
