// What the rules know of a paged cache.
#pragma once

#include "csrc/accelerate/step.h"
#include "csrc/ops/blocks/gather.h"

namespace mlx_fused {

// Where a step's keys lie in the pools. Python works it out once, for all layers. As Columns, it
// describes the dense keys that the model is handed.
struct PagedKeys : blocks::Columns {
  // For paged_attention. The padding after a prompt is a sequence of its own, without keys.
  struct Sequences {
    mx::array table;
    mx::array lengths;
    std::optional<mx::array> cu_seqlens;
    std::optional<mx::array> starts;
    std::optional<RecentIndices> recent = {};
    std::optional<mx::array> ends = {};  // Of the keys that the recent pools lack.
  };

  PagedKeys(Columns columns, Sequences sequences)
      : Columns(std::move(columns)), sequences(std::move(sequences)) {}

  Sequences sequences;
  int tokens = 0;                    // The new ones of each sequence, with their padding.
  std::optional<mx::array> padding;  // The left padding that the cache puts in its masks.
  std::optional<int> window;
  std::optional<int> first_slot;  // Of column 0, if the columns are one run of slots.
};

// New rows for the keys or the values of a cache. Each list has one array, or a quantized triple.
struct Write {
  mx::array rows;  // [B, H, L, D], not quantized.
  Arrays before;
  Arrays after;
  int index = 0;                        // Of the first row, in a dense cache.
  std::optional<mx::array> slots = {};  // [B, L], in pools. Negative for padding.

  struct Recent {
    mx::array before;
    mx::array after;
    mx::array slots;
    bool has_hadamard;  // In the 4-bit pool.
  };
  std::optional<Recent> recent = {};
};

inline Pool pool_of(const Arrays& x) {
  return x.size() == 3 ? Pool{&x[0], &x[1], &x[2]} : Pool{&x[0]};
}

// A paged cache leaves this note for each write.
struct PagedWrite {
  Write keys;
  Write values;
};

}  // namespace mlx_fused
