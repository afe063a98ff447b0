// What the host hands to any kernel. Host and device compile these same definitions, so they hold
// fixed-width scalars only and no implicit padding.
#pragma once

#include "kernels/common/portable.h"

namespace mlx_fused {

enum : uint32_t {
  kChunkBytes = 16,
  kSimdWidth = 32,
  // Low enough for a Metal pipeline that uses every register.
  kMaxThreads = 256,
};

// How a thread may move a chunk: by elements, or by aligned, contiguous runs of 8 or 16 bytes.
enum Access : uint32_t { kByElement, kByHalf, kWhole };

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
