// The arguments of the mixture-of-experts epilogue. Strides count elements; outputs are contiguous.
#pragma once

#include "kernels/common/args.h"

namespace mlx_fused {
namespace moe {

// What a kernel is specialised for.
struct Options {
  uint32_t access;  // An Access.
  uint32_t norm;
};

// Binding indices, in the order of SiluBuffers' pointers. The inputs are also operands of `rows`.
enum SiluBuffer : uint32_t { kGate, kUp, kProduct, kSiluBuffers };

template <typename T>
struct SiluBuffers {
  const MF_DEVICE typename T::Bits* gate;
  const MF_DEVICE typename T::Bits* up;
  MF_DEVICE typename T::Bits* product;
};

// An item is one chunk of one row.
struct SiluArgs {
  uint32_t items;
  uint32_t width;
  Divisor chunks;  // Per row.
  uint32_t unused;
  int64_t gate_feature;
  int64_t up_feature;
  Axes rows;
};
static_assert(sizeof(SiluArgs) == 336, "host and device must agree");

// Binding indices, in the order of SumBuffers' pointers. The first three are operands of `tokens`.
enum SumBuffer : uint32_t {
  kExperts,
  kRouting,
  kResidual,
  kNormWeight,
  kSum,
  kNormed,
  kSumBuffers,
};

template <typename T>
struct SumBuffers {
  const MF_DEVICE typename T::Bits* experts;
  const MF_DEVICE typename T::Bits* routing;
  const MF_DEVICE typename T::Bits* residual;
  const MF_DEVICE typename T::Bits* norm_weight;
  MF_DEVICE typename T::Bits* sum;
  MF_DEVICE typename T::Bits* normed;
};

struct SumArgs {
  uint32_t experts;
  uint32_t width;
  uint32_t has_residual;
  float norm_eps;
  uint32_t threads;  // Per threadgroup.
  Divisor tiles;     // Threadgroups per token.
  int64_t expert_stride;
  int64_t expert_feature;
  int64_t residual_feature;
  Weights routing;
  Weights norm;
  Axes tokens;
};
static_assert(sizeof(SumArgs) == 384, "host and device must agree");

}  // namespace moe
}  // namespace mlx_fused
