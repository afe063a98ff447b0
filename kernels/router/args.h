// The arguments of the router. Strides count elements; outputs are contiguous.
#pragma once

#include "kernels/common/args.h"
#include "kernels/common/floats.h"

namespace mlx_fused {
namespace router {

// A token's logits and keys fill 16 KiB of threadgroup memory, and a lane ranks one group.
enum : uint32_t { kMaxExperts = 2048, kMaxGroups = kSimdWidth };

enum Score : uint32_t { kSoftmax, kSigmoid, kSqrtSoftplus };

// Binding indices, in the order of Buffers' pointers.
enum Buffer : uint32_t { kLogits, kLogitBias, kBias, kExpertScale, kIndices, kWeights, kBuffers };

struct Buffers {
  const MF_DEVICE uint8_t* logits;
  const MF_DEVICE uint8_t* logit_bias;
  const MF_DEVICE uint8_t* bias;
  const MF_DEVICE uint8_t* expert_scale;
  MF_DEVICE uint32_t* indices;
  MF_DEVICE float* weights;
};

struct Settings {
  uint32_t top_k;
  uint32_t score;  // A Score.
  uint32_t groups;
  uint32_t top_groups;
  uint32_t group_top;   // How many of its best experts, 1 or 2, add up to a group's rank.
  uint32_t later_wins;  // Whether a tie goes to the higher index.
  uint32_t nan_loses;   // Or else it wins, and shows in the weights.
  uint32_t normalize;
  float eps;        // Added to the sum that normalises.
  float least_sum;  // Which is then raised to this.
  float scale;
  float dropped_score;  // What the experts of the other groups compete with.
};

struct Args {
  Settings settings;
  uint32_t experts;
  uint32_t unused;
  FloatArray logits;
  FloatArray logit_bias;
  FloatArray bias;
  FloatArray expert_scale;
  Axes tokens;
};
static_assert(sizeof(Args) == 416, "host and device must agree");

}  // namespace router
}  // namespace mlx_fused
