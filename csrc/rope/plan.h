// Chooses a call's arguments, vector width, grid and path from shapes, strides and alignment.
#pragma once

#include "csrc/backend/backend.h"
#include "csrc/rope/call.h"

namespace mlx_fused {

struct RopePlan {
  RopeArgs args;
  Options options;
  bool split;  // One dispatch for each part, instead of one for all.
  uint32_t threads;
  uint32_t threadgroups[kParts];
  size_t bytes;
};

// The arrays are evaluated or allocated, and hold at least one element between them.
RopePlan plan_rope(const RopeCall& call, const RopeArrays& arrays, const Backend& backend);

// Any of the arrays may be null. A ragged batch has both `positions` and `slots`.
LocateArgs plan_locate(
    Locator locator,
    const mx::array* positions,
    const mx::array* slots,
    const mx::array* block_table,
    uint32_t tokens,
    uint32_t blocks,
    uint32_t block_size);

}  // namespace mlx_fused
