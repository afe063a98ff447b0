// The Hadamard transform of each group of a row, on the CPU.
#pragma once

#include "kernels/common/cpu/rows.h"
#include "kernels/paged/hadamard.h"

namespace mlx_fused::cpu {
namespace {

// Splitting a block by parity only reorders the bits of an index, and the transform treats all
// bits alike.
inline void hadamard_groups(Block* row, uint32_t size, uint32_t log2_group_size) {
  const uint32_t blocks = size / kBlock, in_group = (1u << log2_group_size) / kBlock;
  for (uint32_t i = 0; i < blocks; ++i) {
    float x[kBlock];
    write(x, row[i] * hadamard_weight(log2_group_size, 0, 0));
    hadamard_within<kBlock>(x);
    row[i] = read<Block>(x);
  }
  for (uint32_t apart = 1; apart < in_group; apart *= 2) {
    for (uint32_t i = 0; i < blocks; ++i) {
      if ((i & apart) == 0) {
        const Block a = row[i], b = row[i | apart];
        row[i] = {a.even + b.even, a.odd + b.odd};
        row[i | apart] = {a.even - b.even, a.odd - b.odd};
      }
    }
  }
}

}  // namespace
}  // namespace mlx_fused::cpu
