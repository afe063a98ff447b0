// RMSNorm, affine quantization and SiLU, for every back end.
#pragma once

#include "kernels/portable.h"

namespace mlx_fused {

MF_FUNC float inverse_rms(float sum_of_squares, uint32_t count, float eps) {
  return Scalar::rsqrt(Scalar::fma(sum_of_squares, 1.0f / float(count), eps));
}

// A stored code c stands for scale * c + bias.
struct Affine {
  float scale;
  float bias;
  float top;  // The largest code.
  float inverse_scale;
};

// The grid that mx.quantize chooses on the CPU: code 0 is the end of the range that is further from
// zero, and the step is adjusted so that zero is on the grid.
MF_FUNC Affine fit_affine(float lowest, float highest, uint32_t bits) {
  const float top = float((1u << bits) - 1);
  const bool from_lowest = Scalar::abs(lowest) > Scalar::abs(highest);
  const float step = Scalar::max((highest - lowest) / top, 1e-7f);
  const float scale = from_lowest ? step : -step;
  const float edge = from_lowest ? lowest : highest;
  const float steps = Scalar::rint(edge / scale);
  const float fitted = steps == 0.0f ? scale : edge / steps;
  const Affine affine = {fitted, steps == 0.0f ? 0.0f : edge, top, 1.0f / fitted};
  return affine;
}

// Adding this to a float below 2^22 rounds it to an integer, left in the low bits of the sum.
template <typename M>
MF_FUNC typename M::F rounding_offset() {
  return M::splat(12582912.0f);
}

template <typename M>
MF_FUNC typename M::U encode(typename M::F x, Affine affine) {
  typedef typename M::F F;
  // Correcting by the exact remainder gives the bits of a division, in a third of the work.
  const F estimate = (x - affine.bias) * affine.inverse_scale;
  const F remainder = M::fma(estimate, M::splat(-affine.scale), x - affine.bias);
  const F code = M::fma(remainder, M::splat(affine.inverse_scale), estimate);
  const F clamped = M::min(M::max(code, M::splat(0.0f)), M::splat(affine.top));
  return M::as_bits(clamped + rounding_offset<M>()) & 0xffu;
}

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

}  // namespace mlx_fused
