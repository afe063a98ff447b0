// How the host describes pools to a kernel. Strides count elements.
#pragma once

#include "kernels/common/args.h"
#include "kernels/common/indices.h"

namespace mlx_fused {

// A flat pool has blocks of one slot.
struct PoolStrides {
  int64_t block;
  int64_t offset;  // From one slot of a block to the next.
  int64_t head;
  int64_t feature;
};

// One pool: a plain array of rows, or the three arrays of mx.quantize.
struct PoolArgs {
  PoolStrides rows;
  PoolStrides scales;
  PoolStrides biases;
  uint32_t bits;  // Zero unless the pool is quantized.
  uint32_t log2_group_size;
  uint32_t has_hadamard;  // What was quantized is the transform of each group.
  uint32_t unused;
};
static_assert(sizeof(PoolArgs) == 112, "host and device must agree");

// A threadgroup that reads a pool knows where this many of its rows lie.
enum : uint32_t { kOffsetRows = 64 };

template <typename T>
struct PoolBuffers {
  MF_DEVICE typename T::Bits* rows;  // uint32 words if quantized.
  MF_DEVICE typename T::Bits* scales;
  MF_DEVICE typename T::Bits* biases;
};

template <typename T>
struct PoolInputs {
  const MF_DEVICE typename T::Bits* rows;
  const MF_DEVICE typename T::Bits* scales;
  const MF_DEVICE typename T::Bits* biases;
};

// What the K and V pools share: their blocks, and the table that deals them out to sequences.
struct Paging {
  IndexArray table;  // Without one, sequence b has block b alone.
  uint32_t table_columns;
  uint32_t blocks;
  Divisor block_size;
  uint32_t unused;
};
static_assert(sizeof(Paging) == 48, "host and device must agree");

}  // namespace mlx_fused
