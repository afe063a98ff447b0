// What Metal and CUDA spell differently: barriers, SIMD-group functions and 16-bit floats.
#pragma once

#include "kernels/common/args.h"

#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace mlx_fused {

// A 32-bit word holds two 16-bit elements, the first in its low bits.
#if defined(__METAL_VERSION__)

enum : uint32_t { kMaxRegisters = 128 };  // As Backend::max_registers has them.

MF_FUNC void synchronize_threadgroup() {
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
}

MF_FUNC float sum_over_simdgroup(float x) { return metal::simd_sum(x); }
MF_FUNC uint32_t max_over_simdgroup(uint32_t x) { return metal::simd_max(x); }
MF_FUNC bool any_in_simdgroup(bool x) { return metal::simd_any(x); }
MF_FUNC float from_lane_xor(float x, uint16_t mask) { return metal::simd_shuffle_xor(x, mask); }

MF_FUNC float widen(Float16, uint32_t word, uint32_t which) {
  return float(as_type<half>(uint16_t(word >> 16 * which)));
}

// One byte of a word, plus kByteOffset. Converting an integer is slow, so two bytes at a time go
// into the mantissas of two float16 of 2^10, which widen at no cost.
enum : uint32_t { kByteOffset = 1 << 10 };
MF_FUNC float offset_byte(uint32_t word, uint32_t which) {
  return widen(Float16(), (word >> which % 2 * 8 & 0x00ff00ffu) | 0x64006400u, which / 2);
}

MF_FUNC uint32_t narrow(Float16, float first, float second) {
  return uint32_t(as_type<uint16_t>(half(first))) | uint32_t(as_type<uint16_t>(half(second))) << 16;
}

MF_FUNC uint32_t narrow(BFloat16, float first, float second) {
  return uint32_t(as_type<uint16_t>(static_cast<bfloat>(first))) |
      uint32_t(as_type<uint16_t>(static_cast<bfloat>(second))) << 16;
}

#else

enum : uint32_t { kMaxRegisters = 255 };

MF_FUNC void synchronize_threadgroup() { __syncthreads(); }

MF_FUNC bool any_in_simdgroup(bool x) { return __any_sync(0xffffffffu, x); }
MF_FUNC float from_lane_xor(float x, uint16_t mask) {
  return __shfl_xor_sync(0xffffffffu, x, mask);
}

MF_FUNC float from_lane(float x, uint16_t lane) { return __shfl_sync(0xffffffffu, x, lane); }

// Here the byte goes into the mantissa of a float of 2^15.
enum : uint32_t { kByteOffset = 1 << 15 };
MF_FUNC float offset_byte(uint32_t word, uint32_t which) {
  return Scalar::as_float(__byte_perm(word, 0x47000000u, 0x7404 | which << 4));
}

MF_FUNC float sum_over_simdgroup(float x) {
  MF_UNROLL
  for (int distance = kSimdWidth / 2; distance > 0; distance /= 2) {
    x += __shfl_xor_sync(0xffffffffu, x, distance);
  }
  return x;
}

MF_FUNC uint32_t max_over_simdgroup(uint32_t x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(0xffffffffu, x);
#else
  MF_UNROLL
  for (int distance = kSimdWidth / 2; distance > 0; distance /= 2) {
    x = larger(x, __shfl_xor_sync(0xffffffffu, x, distance));
  }
  return x;
#endif
}

MF_FUNC float widen(Float16, uint32_t word, uint32_t which) {
  return __half2float(__ushort_as_half(uint16_t(word >> 16 * which)));
}

MF_FUNC uint32_t narrow(Float16, float first, float second) {
  const __half2 pair = __floats2half2_rn(first, second);
  return reinterpret_cast<const uint32_t&>(pair);
}

MF_FUNC uint32_t narrow(BFloat16, float first, float second) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
  return reinterpret_cast<const uint32_t&>(pair);
}

#endif

MF_FUNC float widen(BFloat16, uint32_t word, uint32_t which) {
  return Scalar::as_float(which ? word & 0xffff0000u : word << 16);
}

MF_FUNC float widen(Float32, uint32_t word, uint32_t) { return Scalar::as_float(word); }

MF_FUNC uint32_t narrow(Float32, float only, float) { return Scalar::as_bits(only); }

}  // namespace mlx_fused
