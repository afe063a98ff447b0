// Chooses the arguments, vector width and grid of the epilogue's kernels.
#pragma once

#include <array>

#include "csrc/backend/backend.h"
#include "kernels/moe/args.h"

namespace mlx_fused::moe {

template <typename Args>
struct MoePlan {
  Args args;
  Options options;
  Grid grid;
  uint32_t units;
};

// Arrays by binding index; null where a call has none. The outputs are allocated, and not empty.
using SiluArrays = std::array<const mx::array*, kSiluBuffers>;
using SumArrays = std::array<const mx::array*, kSumBuffers>;

MoePlan<SiluArgs> plan_silu_mul(const SiluArrays& arrays, const Backend& backend);

// Without routing weights, the experts have no axis of their own, and are added as they are.
MoePlan<SumArgs> plan_weighted_sum(const SumArrays& arrays, float eps, const Backend& backend);

}  // namespace mlx_fused::moe
