// One call of the RoPE family: its parameters, its arrays, and what their shapes mean.
#pragma once

#include <array>

#include "csrc/ops/rope/rotary.h"
#include "csrc/paged/pool.h"

namespace mlx_fused::rope {

enum class RopeOp : uint8_t { rope_pool_fused, rotary, rope, append_kv, rope_cache };

// A call's arrays by RopeBuffer; null where it has none.
using RopeArrays = std::array<const mx::array*, kRopeBuffers>;

struct RopeCall {
  RopeOp op;
  RotarySettings settings;
  bool whole_head = false;   // The rotation was sized to the head, and has to stay so.
  bool heads_first = false;  // Pools are [blocks, heads, block_size, D].
  float norm_eps = 0;
  int64_t first_position = 0;
  int first_index = 0;
  bool has_hadamard_in_values = false;  // With recent pools. Otherwise the keys have it.

  bool operator==(const RopeCall&) const = default;

  // Whether its caches are values, and not pools that it writes in place.
  bool is_pure() const { return op == RopeOp::rope_cache && heads_first; }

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
struct PoolBindings {
  RopeBuffer input;
  RopeBuffer rows;
  RopeBuffer scales;
  RopeBuffer biases;
  RopeBuffer recent;

  Pool in(const RopeArrays& arrays) const { return {arrays[rows], arrays[scales], arrays[biases]}; }
};
constexpr PoolBindings kPools[] = {
    {kK, kKPool, kKScales, kKBiases, kKRecent}, {kV, kVPool, kVScales, kVBiases, kVRecent}};

}  // namespace mlx_fused::rope
