#pragma once

#include "csrc/rope/call.h"

namespace mlx_fused {

constexpr int kMaxHeadSize = 1 << 20;

constexpr const char* kQuantizedFormats =
    "the triple (packed, scales, biases) of mx.quantize in affine mode, with 4 or 8 bits and "
    "groups of 32, 64 or 128";

// Refuses wrong shapes and dtypes. Shapeless compile skips the op, so it calls this again.
void check_call(const RopeCall& call, const RopeArrays& arrays);

// The index arrays of a ragged batch.
void check_ragged(
    const char* op,
    const mx::array& seqlens,
    const mx::array& cu_seqlens,
    const mx::array* block_table);

}  // namespace mlx_fused
