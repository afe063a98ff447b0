// Vectors of the instruction set that this file is compiled for.
//
// All of the CPU's kernel code has internal linkage, so that one set's code cannot stand in for
// another's at link time.
#pragma once

#include <cstring>
#include <utility>

#include "kernels/common/portable.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

namespace mlx_fused::cpu {
namespace {

#if defined(__AVX512F__)
constexpr uint32_t kLanes = 16;
#elif defined(__AVX2__)
constexpr uint32_t kLanes = 8;
#else
constexpr uint32_t kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

// The counterpart of Scalar.
struct Vector {
  using F = Floats;
  using U = Words;

  static MF_FUNC F splat(float x) { return x - F{}; }
  static MF_FUNC F from_signed(U x) { return __builtin_convertvector(Ints(x), F); }
  static MF_FUNC F as_float(U x) { return F(x); }
  static MF_FUNC U as_bits(F x) { return U(x); }
  // Both give b if a is NaN.
  static MF_FUNC F min(F a, F b) { return a < b ? a : b; }
  static MF_FUNC F max(F a, F b) { return a > b ? a : b; }

  static MF_FUNC F fma(F a, F b, F c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__ARM_NEON)
    return F(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
    for (uint32_t i = 0; i < kLanes; ++i) {
      c[i] = fmaf(a[i], b[i], c[i]);
    }
    return c;
#endif
  }
};

// a * b + c, in one rounding only where the instruction set has that.
MF_FUNC Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX2__) || defined(__ARM_NEON)
  return Vector::fma(a, b, c);
#else
  return a * b + c;
#endif
}

// CPU arrays may start at any element, so every access is unaligned.
template <typename V>
MF_FUNC V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
MF_FUNC void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Lane i of the result is lane Pick(i) of a followed by b.
template <uint32_t Pick(uint32_t), uint32_t... kLane>
MF_FUNC Floats shuffle(Floats a, Floats b, std::integer_sequence<uint32_t, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick(kLane)...);
#else
  return __builtin_shuffle(a, b, Words{Pick(kLane)...});
#endif
}

template <uint32_t Pick(uint32_t)>
MF_FUNC Floats shuffle(Floats a, Floats b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<uint32_t, kLanes>());
}

template <uint32_t kParity>
constexpr uint32_t every_other(uint32_t lane) {
  return 2 * lane + kParity;
}

template <uint32_t kFrom>
constexpr uint32_t alternating(uint32_t lane) {
  return kFrom + lane / 2 + lane % 2 * kLanes;
}

template <uint32_t kDistance>
constexpr uint32_t opposite(uint32_t lane) {
  return lane ^ kDistance;
}

// Combines all lanes, in a fixed order.
template <uint32_t kDistance = kLanes / 2, typename Combine>
MF_FUNC float reduce(Floats x, Combine combine) {
  x = combine(x, shuffle<opposite<kDistance>>(x, x));
  if constexpr (kDistance > 1) {
    return reduce<kDistance / 2>(x, combine);
  } else {
    return x[0];
  }
}

MF_FUNC float sum_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

// Reads and writes kLanes float16 values.
#if defined(__AVX512F__)
// The unmasked intrinsics trip -Wmaybe-uninitialized in GCC 12.
MF_FUNC Floats read_float16(const void* from) {
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
}
MF_FUNC void write_float16(void* to, Floats x) {
  write(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__)
MF_FUNC Floats read_float16(const void* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
MF_FUNC void write_float16(void* to, Floats x) {
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__ARM_NEON)
MF_FUNC Floats read_float16(const void* from) {
  return Floats(vcvt_f32_f16(read<float16x4_t>(from)));
}
MF_FUNC void write_float16(void* to, Floats x) { write(to, vcvt_f16_f32(float32x4_t(x))); }
#else
// The exponent biases differ by 112, and the mantissas by 13 bits.
MF_FUNC Floats read_float16(const void* from) {
  const Words bits = __builtin_convertvector(read<Shorts>(from), Words);
  const Words magnitude = bits & 0x7fffu;
  const Words finite = Words(Floats(magnitude << 13) * 0x1p112f);
  const Words special = Words(magnitude >= 0x7c00u) & 0x7f800000u;
  return Floats(finite | special | (bits & 0x8000u) << 16);
}
MF_FUNC void write_float16(void* to, Floats x) {
  const Words magnitude = Words(x) & 0x7fffffffu;
  const Words normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  // Floats just above one half are as far apart as float16's subnormals.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - Words(Vector::splat(0.5f));
  Words bits = Floats(magnitude) < 0x1p-14f ? subnormal : normal;
  bits = Floats(magnitude) < 0x1p16f ? bits : 0x7c00u | (Words(x != x) & 0x200u);
  write(to, __builtin_convertvector(bits | (Words(x) >> 16 & 0x8000u), Shorts));
}
#endif

}  // namespace
}  // namespace mlx_fused::cpu
