// A layer's experts, from their input to the new residual. python/mlx_fused/moe.py documents it.
#pragma once

#include "csrc/core/operands.h"
#include "kernels/experts/args.h"

namespace mlx_fused::experts {

// The places of a call's arrays. Each Projection has kParts of them, in the order of Part.
// Only `linear` has kNorm, the weights of an RMSNorm of x.
enum Input : uint32_t {
  kX,
  kChosen,
  kChosenWeights,
  kSharedGateLogit,
  kResidual,
  kNorm,
  kProjections
};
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

// The projections whose places those of `linear` take, in order. Each of these multiplies x.
constexpr uint32_t kLinearSlots[kRoles] = {
    kGate, kUp, uint32_t(kSharedFirst) + kGate, uint32_t(kSharedFirst) + kUp};

struct NormSettings {
  float eps = 0;
  uint32_t keeps_normed = false;
};

// For accelerate: x, or its RMSNorm, times each of up to kRoles matrices, plus its bias, in one
// launch. The residual is added to the first result. With `keeps_normed`, that norm is the last.
Arrays linear(const Inputs& inputs, const NormSettings& norm, mx::Stream stream);

}  // namespace mlx_fused::experts
