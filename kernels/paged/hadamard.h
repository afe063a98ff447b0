// The Hadamard transform of each group of a row, for every back end. It is orthogonal and its own
// inverse, so applied to Q and K it keeps the scores, while it spreads K's outliers over the group.
//
// A GPU thread wants a few consecutive features of the result. It adds up the group's runs of that
// length, each with its sign, and then transforms that one sum.
#pragma once

#include "kernels/common/portable.h"

namespace mlx_fused {

// The weight of run `from` in run `to`, of the at most 32 in a group of 32, 64 or 128 features.
MF_FUNC float hadamard_weight(uint32_t log2_group_size, uint32_t to, uint32_t from) {
  const uint32_t parities = 0x96696996u;
  const float size = log2_group_size == 5 ? 0.176776695f
      : log2_group_size == 6              ? 0.125f
                                          : 0.0883883476f;
  return parities >> (to & from) & 1 ? -size : size;
}

// Without the factor, which is in the weights.
template <uint32_t kLength>
MF_FUNC void hadamard_within(MF_THREAD float* x) {
  MF_UNROLL
  for (uint32_t apart = 1; apart < kLength; apart *= 2) {
    MF_UNROLL
    for (uint32_t i = 0; i < kLength; ++i) {
      if ((i & apart) == 0) {
        const float sum = x[i] + x[i | apart];
        x[i | apart] = x[i] - x[i | apart];
        x[i] = sum;
      }
    }
  }
}

}  // namespace mlx_fused
