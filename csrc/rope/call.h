// One call of the RoPE family: its parameters, its arrays, and what their shapes mean.
#pragma once

#include <array>

#include "csrc/rope/rotation.h"

namespace mlx_fused {

enum class RopeOp : uint8_t { rope_pool_fused, rotary, rope, append_kv, rope_cache };

// A call's arrays by RopeBuffer; null where it has none.
using RopeArrays = std::array<const mx::array*, kRopeBuffers>;

struct RopeCall {
  RopeOp op;
  Rotation rotation;
  bool whole_head = false;   // The rotation was sized to the head, and has to stay so.
  bool heads_first = false;  // Pools are [blocks, heads, block_size, D].
  float norm_eps = 0;
  int64_t first_position = 0;
  int first_index = 0;

  bool operator==(const RopeCall&) const = default;

  Locator locator() const {
    return op == RopeOp::append_kv                       ? kRagged
        : op == RopeOp::rope || op == RopeOp::rope_cache ? kSequential
                                                         : kListed;
  }

  // The names that the caller knows, for messages.
  const char* name() const;
  const char* name(RopeBuffer buffer) const;
};

// The buffers of K and of V.
struct PoolSlots {
  RopeBuffer input;
  RopeBuffer rows;
  RopeBuffer scales;
  RopeBuffer biases;
};
constexpr PoolSlots kPools[] = {{kK, kKPool, kKScales, kKBiases}, {kV, kVPool, kVScales, kVBiases}};

// The axes of a pool. A flat pool has blocks of one slot, and no offset axis.
struct PoolAxes {
  PoolAxes(const mx::array& pool, bool heads_first)
      : offset(
            pool.ndim() == 3  ? -1
                : heads_first ? 2
                              : 1),
        head(offset == 1 ? 2 : 1),
        blocks(pool.shape(0)),
        block_size(offset < 0 ? 1 : pool.shape(offset)) {}

  int offset;
  int head;
  int blocks;
  int block_size;
};

}  // namespace mlx_fused
