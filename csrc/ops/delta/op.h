// A gated delta layer between its projections. python/mlx_fused/_ops/delta.py documents it.
#pragma once

#include "csrc/core/operands.h"
#include "kernels/delta/args.h"

namespace mlx_fused::delta {

// By binding index. The inputs, windows and taps have one array each, or one for each Part.
using Inputs = Operands<kOut>;

struct Sizes {
  int sequences;
  int tokens;
  int value_heads;
  int key_size;
  int value_size;
  int taps;
  int arrays;
};

// Refuses arrays that do not fit together.
Sizes sizes_of(const Inputs& inputs, uint32_t key_heads);

// Returns the result, the next state, and then the next window of each input.
Arrays gated_delta_step(const Inputs& inputs, const Settings& settings, mx::Stream stream);

}  // namespace mlx_fused::delta
