// Recognises the masks that mlx-lm's caches make, without evaluating them.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "mlx/array.h"

namespace mlx_fused {

namespace mx = mlx::core;
namespace nb = nanobind;

// What a causal mask hides beside the future.
struct CausalMask {
  std::optional<int64_t> window;
  std::optional<mx::array> padding;  // [sequences]: so many first keys of each.
};

class MaskReader {
 public:
  // `make_mask` is called as mlx-lm's create_causal_mask is. It may return None.
  explicit MaskReader(nb::object make_mask) : make_mask_(std::move(make_mask)) {}

  // Nothing, unless this is a causal mask for these sizes.
  std::optional<CausalMask> read(nb::handle mask, int sequences, int queries, int keys);

 private:
  std::optional<CausalMask> match(const mx::array& mask) const;

  // The layers of a step share a few masks, so each is matched once. A node's address can be
  // reused, and a handle can be pointed at another node, so both have to be the same.
  struct Known {
    nb::object handle;  // A weak reference: the mask of a prompt is large.
    uintptr_t node;
    std::optional<CausalMask> meaning;
  };

  nb::object make_mask_;
  std::vector<Known> known_;
};

}  // namespace mlx_fused
