#pragma once

#include "csrc/core/primitive.h"
#include "csrc/ops/attention/call.h"
#include "csrc/paged/recent.h"

namespace mlx_fused::attention {

// Checks a call and adds it to the graph. Returns the output, and the lse if the call asks for it.
Arrays paged_attention(const Call& call, const Operands& arrays, mx::Stream stream);

struct Recent {
  const mx::array& k;
  const mx::array& v;
  const RecentIndices& indices;
  const mx::array& ends;  // Of the keys that they lack, counted as kv_lens counts.
};

// The same on the 4-bit pools of paged/recent.h. One node takes the recent keys, and a second adds
// the others to its result.
Arrays paged_attention(const Call& call, Operands arrays, const Recent& recent, mx::Stream stream);

}  // namespace mlx_fused::attention
