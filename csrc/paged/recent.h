// The 4-bit pools of accelerate. Their keys have a Hadamard transform, and beside them are small
// unquantized pools, with blocks of their own, for the recent tokens of each sequence.
#pragma once

#include "csrc/paged/pool.h"

namespace mlx_fused {

// A query reads its own key and this many before it from the recent pools, if they have those.
constexpr int kRecentKeys = 64;

// Where the recent pools have each sequence. They have its last keys, from `starts` to `lengths`
// in its row of `table`.
struct RecentIndices {
  mx::array table;
  mx::array lengths;
  mx::array starts;
};

// MLA caches its latents as the keys, and its rotary keys as the values. Its latents are summed as
// values too, so there the transform is for the other pool.
inline bool has_hadamard_in_values(int heads, int key_size, int value_size) {
  return heads == 1 && value_size > 0 && key_size >= 2 * value_size;
}

}  // namespace mlx_fused
