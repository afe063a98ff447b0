// Refuses pools and block tables of a wrong shape or dtype.
#pragma once

#include "csrc/paged/pool.h"

namespace mlx_fused {

constexpr const char* kQuantizedFormats =
    "the triple (packed, scales, biases) of mx.quantize in affine mode, with 4 or 8 bits and "
    "groups of 32, 64 or 128";

// What messages call a pool's arrays.
struct PoolNames {
  const char* rows;
  const char* scales;
  const char* biases;
};

// What an op asks of both of its pools.
struct PoolRules {
  const char* op;
  bool heads_first;
  bool may_be_flat;
  const mx::array& k_rows;  // It says how many slots there are, so it has to be checked first.
  mx::Dtype dtype;
  const char* dtype_source;  // The argument that has this dtype.
};

// What one pool has to hold, and the words that say why.
struct PoolContents {
  int heads;
  int head_size;
  const char* why;
};

void check_pool(
    const PoolRules& rules, const Pool& pool, const PoolNames& names, const PoolContents& contents);

// The index arrays of a ragged batch. `name` is that of the lengths, and the last two may be null.
void check_ragged(
    const char* op,
    const char* name,
    const mx::array& lengths,
    const mx::array* cu_seqlens,
    const mx::array* block_table);

}  // namespace mlx_fused
