// The index arrays of one step of a paged cache. Python works them out once, for all layers.
#pragma once

#include "csrc/ops/blocks/gather.h"

namespace mlx_fused {

// As Columns, it describes the dense keys that the model is handed.
struct Step : blocks::Columns {
  // For paged_attention. The padding after a prompt is a sequence of its own, without keys.
  struct Sequences {
    mx::array table;
    mx::array lengths;
    std::optional<mx::array> cu_seqlens;
    std::optional<mx::array> starts;
  };

  Step(Columns columns, mx::array slots, Sequences sequences, std::optional<mx::array> padding)
      : Columns(std::move(columns)),
        slots(std::move(slots)),
        sequences(std::move(sequences)),
        padding(std::move(padding)) {}

  mx::array slots;  // [sequences, new tokens], negative for padding.
  Sequences sequences;
  std::optional<mx::array> padding;  // The left padding that the cache puts in its masks.
  std::optional<int> window;
  std::optional<int> first_slot;  // Of column 0, if the columns are one run of slots.
};

}  // namespace mlx_fused
