// Reads a norm and a rotation back out of the graph, so that one op can take their place.
#pragma once

#include <optional>

#include "csrc/ops/rope/ops.h"

namespace mlx_fused {

// How [B, H, L, D] queries or keys came to be. Pointers lead into the graph of the result.
struct Rotated {
  // Nothing, unless `x` is the pending result of rotate_heads.
  static std::optional<Rotated> match(const mx::array& x);

  // The same for `x`, if `normed` is its RMSNorm without weights, as Llama 4's keys are. A rotation
  // keeps a head's length, so that norm can just as well come first.
  static std::optional<Rotated> match_then_norm(const mx::array& x, const mx::array& normed);

  bool rotates_as(const Rotated& other) const;

  // Steps `source` back over a pending normalize_heads, if it has `only_eps` or that is negative,
  // and if there is no norm yet.
  void absorb_norm(float only_eps);

  uintptr_t id;  // Of the result of rotate_heads.
  mx::Stream stream;
  rope::Rotary rotary;
  rope::Offset offset;
  mx::array source;
  const mx::array* norm = nullptr;
  float norm_eps = -1;
};

}  // namespace mlx_fused
