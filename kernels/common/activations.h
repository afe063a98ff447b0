// The sigmoid and its relatives, for every back end.
#pragma once

#include "kernels/common/formulas.h"

namespace mlx_fused {

// factor / (1 + e^-gate), with e^x = 2^n e^r and |r| <= ln(2) / 2.
template <typename M>
MF_FUNC typename M::F times_sigmoid(typename M::F factor, typename M::F gate) {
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
  return factor * (1.0f - (shifted - bounded)) / M::fma(series, power, M::splat(1.0f));
}

template <typename M>
MF_FUNC typename M::F silu(typename M::F gate) {
  return times_sigmoid<M>(gate, gate);
}

MF_FUNC float sigmoid(float x) { return is_nan(x) ? x : times_sigmoid<Scalar>(1.0f, x); }

MF_FUNC float exponential(float x) { return Scalar::exp2(x * 1.44269504f); }

// ln(1 + e^x). The quotient makes up for the rounding of 1 + tail.
MF_FUNC float softplus(float x) {
  const float tail = exponential(-Scalar::abs(x));
  const float sum = 1.0f + tail;
  const float rest = sum == 1.0f ? tail : Scalar::log2(sum) * 0.693147182f * (tail / (sum - 1.0f));
  return Scalar::max(x, 0.0f) + rest;
}

}  // namespace mlx_fused
