// The affine quantization of mx.quantize, for every back end.
#pragma once

#include "kernels/common/formulas.h"

namespace mlx_fused {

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

}  // namespace mlx_fused
