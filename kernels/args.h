// What the host hands to any kernel. Host and device compile these same definitions, so they hold
// fixed-width scalars only and no implicit padding.
#pragma once

#include "kernels/portable.h"

namespace mlx_fused {

enum class Kernel : uint32_t {
  rope_fused,
  rope_q,
  rope_k,
  rope_v,
  locate_tokens,
  silu_mul,
  weighted_sum,
};

enum class Format : uint32_t { float32, float16, bfloat16 };

enum : uint32_t {
  kChunkBytes = 16,
  kSimdWidth = 32,
  // Low enough for a Metal pipeline that uses every register.
  kMaxThreads = 256,
  // With the norm or quantized pools, each head of each thread needs a cell of 40 bytes of
  // threadgroup memory. Metal's shader validation doubles that, and Metal allows 32 KiB.
  kCellsOnMetal = 256,
  kCellsOnCuda = 512,
};

// How a thread may move a chunk: by elements, or by aligned, contiguous runs of 8 or 16 bytes.
enum Access : uint32_t { kByElement, kByHalf, kWhole };

// What a kernel is specialised for. On Metal, field i is function constant i.
struct Options {
  uint32_t access;  // An Access.
  uint32_t norm;
  uint32_t quantize;
  uint32_t traditional;
  uint32_t locator;  // A Locator.
  uint32_t angles;   // An AngleSource.
  uint32_t heads_per_thread;
};
static_assert(sizeof(Options) == 28, "host and device must agree");

// Division by a multiplication and a shift, for numerators below 2^31.
struct Divisor {
  uint32_t value;
  uint32_t multiplier;
  uint32_t shift;
};

MF_FUNC uint32_t divide(uint32_t n, const MF_CONSTANT Divisor& d) {
  return (Scalar::multiply_high(n, d.multiplier) + n) >> d.shift;
}

enum : uint32_t { kMaxAxes = 6, kMaxOperands = 4 };

struct Axis {
  Divisor size;
  uint32_t unused;
  int64_t strides[kMaxOperands];
};

// Leading axes that several arrays share, innermost first. There is always at least one.
struct Axes {
  uint32_t count;
  uint32_t unused;
  Axis axis[kMaxAxes];
};
static_assert(sizeof(Axes) == 296, "host and device must agree");

// The offset, in elements, of flat index `index` in one of the arrays.
MF_FUNC int64_t offset_of(const MF_CONSTANT Axes& axes, uint32_t operand, uint32_t index) {
  int64_t offset = 0;
  uint32_t i = 0;
  MF_NO_UNROLL
  for (; i + 1 < axes.count; ++i) {
    const uint32_t outer = divide(index, axes.axis[i].size);
    offset += int64_t(index - outer * axes.axis[i].size.value) * axes.axis[i].strides[operand];
    index = outer;
  }
  return offset + int64_t(index) * axes.axis[i].strides[operand];
}

// A vector of factors, stored in the format of the data that it scales or in float32.
enum WeightType : uint32_t { kNoWeights, kNativeWeights, kFloat32Weights };

struct Weights {
  int64_t stride;
  uint32_t type;  // A WeightType.
  uint32_t unused;
};

}  // namespace mlx_fused
