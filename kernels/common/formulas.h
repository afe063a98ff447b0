// Arithmetic that several families share, for every back end.
#pragma once

#include "kernels/common/portable.h"

namespace mlx_fused {

MF_FUNC bool is_nan(float x) { return (Scalar::as_bits(x) & 0x7fffffffu) > 0x7f800000u; }

MF_FUNC float inverse_rms(float sum_of_squares, uint32_t count, float eps) {
  return Scalar::rsqrt(Scalar::fma(sum_of_squares, 1.0f / float(count), eps));
}

// Adding this to a float below 2^22 rounds it to an integer, left in the low bits of the sum.
// That needs sums to be rounded to the nearest float. Metal's specification also allows a GPU to
// round them towards zero, which the self-test's quantized cases would show.
template <typename M>
MF_FUNC typename M::F rounding_offset() {
  return M::splat(12582912.0f);
}

}  // namespace mlx_fused
