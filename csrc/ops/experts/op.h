// A layer's experts, from their input to the new residual. python/mlx_fused/moe.py documents it.
#pragma once

#include "csrc/core/operands.h"
#include "kernels/experts/args.h"

namespace mlx_fused::experts {

// The places of a call's arrays. Each Projection has kParts of them, in the order of Part.
enum Input : uint32_t { kX, kChosen, kChosenWeights, kSharedGateLogit, kResidual, kProjections };
enum Projection : uint32_t { kGate, kUp, kDown, kSharedFirst, kProjectionCount = 2 * kSharedFirst };

constexpr uint32_t place_of(uint32_t projection, Part part = kWeight) {
  return kProjections + projection * kParts + part;
}

constexpr size_t kInputs = place_of(kProjectionCount);
using Inputs = Operands<kInputs>;

constexpr const char* kProjectionNames[kProjectionCount] = {
    "gate", "up", "down", "shared's gate", "shared's up", "shared's down"};

constexpr Activation kSilu = {false, 1.0f, 0.0f, INFINITY, INFINITY, 0.0f};

// A projection's format follows from its shapes and its number of input features.
struct Layout {
  Format format;
  uint32_t group_size;
};

// Refuses shapes that are no format.
Layout layout_of(const Inputs& inputs, uint32_t projection);

mx::array experts(const Inputs& inputs, const Activation& activation, mx::Stream stream);

// One projection alone, for the rule that takes the CPU's quantized products. Only the CPU has this
// kernel. Neither x nor the weight may be empty.
mx::array linear(const mx::array& x, const Operands<kParts>& parts, mx::Stream stream);

}  // namespace mlx_fused::experts
