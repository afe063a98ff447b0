// The rotation itself, for every back end: position to phase, phase to cos and sin, and the turn.
//
// A pair's rate is a 64-bit fraction of a turn per position. Its wrapping product with the position
// drops whole turns exactly, so the error does not grow with position and needs no float64.
#pragma once

#include "kernels/rope/args.h"

namespace mlx_fused {
namespace rope {

template <typename M>
struct Angle {
  typename M::F cos;
  typename M::F sin;
};

// The angle in units of 2^-32 turns.
MF_FUNC uint32_t phase_of(uint64_t turns, int64_t position) {
  return uint32_t(turns * uint64_t(position) >> 32);
}

template <typename M>
MF_FUNC Angle<M> angle_of(typename M::U phase) {
  typedef typename M::F F;
  typedef typename M::U U;
  const float radians_per_unit = 6.283185307179586f / 4294967296.0f;
  const U quadrant = (phase + (1u << 29)) >> 30;
  const F x = M::from_signed(phase - (quadrant << 30)) * radians_per_unit;
  const F xx = x * x;

  // Taylor series. With |x| <= pi / 4 the first omitted terms are below 2e-9 and 3e-8.
  F s = M::fma(xx, M::splat(1.0f / 362880), M::splat(-1.0f / 5040));
  s = M::fma(xx, s, M::splat(1.0f / 120));
  s = M::fma(xx, s, M::splat(-1.0f / 6));
  const U sin = M::as_bits(M::fma(xx * x, s, x));
  F c = M::fma(xx, M::splat(1.0f / 40320), M::splat(-1.0f / 720));
  c = M::fma(xx, c, M::splat(1.0f / 24));
  c = M::fma(xx, c, M::splat(-1.0f / 2));
  const U cos = M::as_bits(M::fma(xx, c, M::splat(1.0f)));

  // Odd quadrants exchange the two, and the quadrant gives the signs.
  const U exchange = (sin ^ cos) & (0u - (quadrant & 1u));
  Angle<M> angle;
  angle.cos = M::as_float(cos ^ exchange ^ (((quadrant + 1u) & 2u) << 30));
  angle.sin = M::as_float(sin ^ exchange ^ ((quadrant & 2u) << 30));
  return angle;
}

// One feature of a rotated pair. The pair's first feature takes -sin, and its second takes sin.
template <typename M>
MF_FUNC typename M::F turn(
    typename M::F x, typename M::F partner, typename M::F cos, typename M::F sin) {
  return M::fma(x, cos, partner * sin);
}

// Whether position / freq is a number: freq is not NaN, zero or subnormal.
MF_FUNC bool is_usable_freq(float freq) {
  const uint32_t magnitude = Scalar::as_bits(freq) & 0x7fffffffu;
  return magnitude >= 0x00800000u && magnitude <= 0x7f800000u;
}

// |scale| / (2 pi freq) in units of 2^-64 turns, by long division by the mantissa of freq.
// A float estimates each 21-bit digit, and the exact signed remainder corrects it in the next.
MF_FUNC uint64_t turns_of(float freq, const MF_CONSTANT AngleArgs& a) {
  const uint32_t bits = Scalar::as_bits(freq);
  const int32_t exponent = int32_t(bits >> 23 & 0xffu);
  const uint32_t mantissa = (bits & 0x7fffffu) | 0x800000u;
  const float estimate = float(1 << 21) / float(mantissa);

  uint32_t remainder = uint32_t(a.scale_turns >> 42);
  uint64_t rest = a.scale_turns << 22;
  uint64_t quotient = 0;
  MF_UNROLL
  for (int i = 0; i < 3; ++i) {
    const int32_t digit = int32_t(Scalar::from_signed(remainder) * estimate);
    remainder = (remainder << 21) + uint32_t(rest >> 43) - uint32_t(digit) * mantissa;
    rest <<= 21;
    quotient = (quotient << 21) + uint64_t(int64_t(digit));
  }

  // |freq| is mantissa * 2^(exponent - 150), and the quotient carries a factor of 2^21.
  const int32_t shift = a.scale_exponent - (exponent - 150) - 21;
  if (exponent == 0xff || shift >= 64 || shift <= -64) {
    return 0;
  }
  const uint64_t turns = shift >= 0 ? quotient << shift : quotient >> -shift;
  return bits >> 31 ? 0 - turns : turns;
}

// Pair `pair` of a cos/sin table with `pairs` columns, or NaN outside it.
MF_FUNC Angle<Scalar> look_up_angle(
    const MF_DEVICE uint8_t* table,
    const MF_CONSTANT AngleArgs& a,
    uint32_t pairs,
    uint32_t pair,
    int64_t position) {
  Angle<Scalar> angle = {Scalar::nan(), Scalar::nan()};
  if (uint64_t(position) < a.max_position) {
    const uint64_t both = ((const MF_DEVICE uint64_t*)table)[uint64_t(position) * pairs + pair];
    angle.cos = Scalar::as_float(uint32_t(both));
    angle.sin = Scalar::as_float(uint32_t(both >> 32));
  }
  return angle;
}

}  // namespace rope
}  // namespace mlx_fused
