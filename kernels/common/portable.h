// The few spellings that differ between Metal, CUDA and plain C++.
//
// Everything that includes this file, but for the CPU's loops, is written in the C++14 subset that
// Metal accepts: no lambdas, no double, and an address space on every pointer and reference.
#pragma once

#if defined(__METAL_VERSION__)
#include <metal_stdlib>
#define MF_FUNC inline __attribute__((always_inline))
#define MF_DEVICE device
#define MF_CONSTANT constant
#define MF_SHARED threadgroup
#define MF_THREAD thread
#define MF_UNROLL _Pragma("clang loop unroll(full)")
#define MF_NO_UNROLL _Pragma("clang loop unroll(disable)")
#else
#include <math.h>
#include <stdint.h>
#define MF_DEVICE
#define MF_CONSTANT
#define MF_SHARED
#define MF_THREAD
#if defined(__CUDACC__)
#define MF_FUNC __device__ __forceinline__
#define MF_UNROLL _Pragma("unroll")
#define MF_NO_UNROLL _Pragma("unroll 1")
#else
// Always inlined, so that the linker cannot hand one instruction set's copy to another's caller.
#define MF_FUNC inline __attribute__((always_inline))
#define MF_UNROLL
#define MF_NO_UNROLL
#endif
#endif

namespace mlx_fused {

// Arithmetic on one float. The shared formulas take this or the CPU's vector counterpart as `M`,
// and spell out every fused multiply-add, so that their bits do not depend on the compiler.
struct Scalar {
  typedef float F;
  typedef uint32_t U;

  static MF_FUNC F splat(float x) { return x; }
  static MF_FUNC F from_signed(U x) { return float(int32_t(x)); }
#if defined(__METAL_VERSION__)
  static MF_FUNC F as_float(U x) { return as_type<float>(x); }
  static MF_FUNC U as_bits(F x) { return as_type<uint32_t>(x); }
  static MF_FUNC F fma(F a, F b, F c) { return metal::fma(a, b, c); }
  // Source that MLX compiles at run time gets the fast functions by default, which disregard NaN.
  static MF_FUNC F min(F a, F b) { return metal::precise::fmin(a, b); }
  static MF_FUNC F max(F a, F b) { return metal::precise::fmax(a, b); }
  static MF_FUNC F rint(F x) { return metal::precise::rint(x); }
  static MF_FUNC F sqrt(F x) { return metal::precise::sqrt(x); }
  static MF_FUNC F rsqrt(F x) { return metal::precise::rsqrt(x); }
  static MF_FUNC F exp2(F x) { return metal::fast::exp2(x); }
  static MF_FUNC F log2(F x) { return metal::precise::log2(x); }
  static MF_FUNC F tanh(F x) { return metal::precise::tanh(x); }
  static MF_FUNC U multiply_high(U a, U b) { return metal::mulhi(a, b); }
#else
#if defined(__CUDACC__)
  static MF_FUNC F as_float(U x) { return __uint_as_float(x); }
  static MF_FUNC U as_bits(F x) { return __float_as_uint(x); }
  static MF_FUNC F min(F a, F b) { return fminf(a, b); }
  static MF_FUNC F max(F a, F b) { return fmaxf(a, b); }
  static MF_FUNC F rsqrt(F x) { return rsqrtf(x); }
  static MF_FUNC F exp2(F x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));  // exp2f adds steps for subnormal results.
    return x;
  }
  static MF_FUNC U multiply_high(U a, U b) { return __umulhi(a, b); }
#else
  static MF_FUNC F as_float(U x) { return __builtin_bit_cast(F, x); }
  static MF_FUNC U as_bits(F x) { return __builtin_bit_cast(U, x); }
  static MF_FUNC F min(F a, F b) { return a < b ? a : b; }
  static MF_FUNC F max(F a, F b) { return a > b ? a : b; }
  static MF_FUNC F rsqrt(F x) { return 1.0f / sqrtf(x); }
  static MF_FUNC F exp2(F x) { return exp2f(x); }
  static MF_FUNC U multiply_high(U a, U b) { return U(uint64_t(a) * b >> 32); }
#endif
  static MF_FUNC F fma(F a, F b, F c) { return fmaf(a, b, c); }
  static MF_FUNC F rint(F x) { return rintf(x); }
  static MF_FUNC F sqrt(F x) { return sqrtf(x); }
  static MF_FUNC F log2(F x) { return log2f(x); }
  static MF_FUNC F tanh(F x) { return tanhf(x); }
#endif
  static MF_FUNC F abs(F x) { return as_float(as_bits(x) & 0x7fffffffu); }
  static MF_FUNC F nan() { return as_float(0x7fc00000u); }
};

MF_FUNC uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }
MF_FUNC uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

// Element types. Kernels move elements as raw bits, so a copy keeps even a NaN's payload.
// kWidth elements fill the 16 bytes that a GPU thread moves at once.
struct Float32 {
  typedef uint32_t Bits;
  enum : uint32_t { kWidth = 4 };
};
struct Float16 {
  typedef uint16_t Bits;
  enum : uint32_t { kWidth = 8 };
};
struct BFloat16 {
  typedef uint16_t Bits;
  enum : uint32_t { kWidth = 8 };
};

}  // namespace mlx_fused
