// SiLU, for every back end.
#pragma once

#include "kernels/common/formulas.h"

namespace mlx_fused {
namespace moe {

// gate / (1 + e^-gate), with e^x = 2^n e^r and |r| <= ln(2) / 2.
template <typename M>
MF_FUNC typename M::F silu(typename M::F gate) {
  typedef typename M::F F;
  // These bounds keep n within -126 and 128.
  const F x = M::min(M::max(-gate, M::splat(-87.0f)), M::splat(89.0f));
  const F shifted = M::fma(x, M::splat(1.44269504f), rounding_offset<M>());
  const F n = shifted - rounding_offset<M>();
  // ln(2) in two pieces: the nearest float, and what it misses.
  const F r = M::fma(n, M::splat(1.90465421e-9f), M::fma(n, M::splat(-0.693147182f), x));

  F series = M::fma(r, M::splat(1.0f / 720), M::splat(1.0f / 120));
  series = M::fma(r, series, M::splat(1.0f / 24));
  series = M::fma(r, series, M::splat(1.0f / 6));
  series = M::fma(r, series, M::splat(1.0f / 2));
  series = M::fma(r, series, M::splat(1.0f));
  series = M::fma(r, series, M::splat(1.0f));
  // 2^128 would be infinite, which a shader's compiler may assume never happens. The result is zero
  // there, so the numerator is made zero instead.
  const F bounded = M::min(shifted, rounding_offset<M>() + 127.0f);
  const F power = M::as_float((M::as_bits(bounded) + 127u) << 23);
  return gate * (1.0f - (shifted - bounded)) / M::fma(series, power, M::splat(1.0f));
}

}  // namespace moe
}  // namespace mlx_fused
