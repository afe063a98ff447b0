// Reads single numbers out of arrays of any floating type, and decodes the narrow formats.
#pragma once

#include "kernels/common/portable.h"

namespace mlx_fused {

enum FloatType : uint32_t { kNoFloats, kFloat32, kFloat16, kBFloat16 };

// `stride` counts elements along the last axis.
struct FloatArray {
  int64_t stride;
  uint32_t type;  // A FloatType.
  uint32_t unused;
};

// The number in the low bits of `code`: a sign, an exponent and a mantissa, with no infinity. It
// makes no subnormal float on the way, which a GPU may flush to zero.
template <typename M, uint32_t kExponentBits, uint32_t kMantissaBits>
MF_FUNC typename M::F minifloat(typename M::U code) {
  const uint32_t bits = kExponentBits + kMantissaBits;
  const uint32_t excess = 128 - (1u << (kExponentBits - 1));
  const typename M::F normal =
      M::as_float(((code & ((1u << bits) - 1)) << (23 - kMantissaBits)) + (excess << 23));
  const typename M::F subnormal = normal + normal - Scalar::as_float((excess + 1) << 23);
  return M::as_float(M::as_bits(M::min(normal, subnormal)) | (code >> bits & 1u) << 31);
}

MF_FUNC float to_float(Float32, uint32_t bits) { return Scalar::as_float(bits); }
MF_FUNC float to_float(BFloat16, uint32_t bits) { return Scalar::as_float(bits << 16); }
MF_FUNC float to_float(Float16, uint32_t bits) {
  const uint32_t special = (bits & 0x7c00u) == 0x7c00u ? 0x7f800000u : 0;
  return Scalar::as_float(Scalar::as_bits(minifloat<Scalar, 5, 10>(bits)) | special);
}

// The element `at` elements from the start, or `absent` if there is no such array.
MF_FUNC float read_float(
    const MF_DEVICE uint8_t* data, uint32_t type, int64_t at, float absent = 0.0f) {
  if (type == kNoFloats) {
    return absent;
  }
  if (type == kFloat32) {
    return ((const MF_DEVICE float*)data)[at];
  }
  const uint32_t bits = ((const MF_DEVICE uint16_t*)data)[at];
  return type == kFloat16 ? to_float(Float16(), bits) : to_float(BFloat16(), bits);
}

}  // namespace mlx_fused
