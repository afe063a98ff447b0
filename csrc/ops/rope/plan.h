// Chooses a call's arguments, vector width, grid and path from shapes, strides and alignment.
#pragma once

#include "csrc/backend/backend.h"
#include "csrc/ops/rope/call.h"

namespace mlx_fused::rope {

struct RopePlan {
  RopeArgs args;
  Options options;
  bool split;  // One dispatch for each part, instead of one for all.
  uint32_t threads;
  uint32_t threadgroups[kParts];
  uint32_t threadgroup_bytes[kParts];
  size_t bytes;
};

// The arrays are evaluated or allocated, and hold at least one element between them.
RopePlan plan_rope(const RopeCall& call, const RopeArrays& arrays, const Backend& backend);

// Describes whichever index arrays there are.
LocateArgs plan_locate(
    const RopeArrays& arrays, uint32_t tokens, uint32_t blocks, uint32_t block_size);

}  // namespace mlx_fused::rope
