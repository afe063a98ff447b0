// The Metal entry points of the epilogue. They only collect what the shared bodies take.
#include "kernels/common/entry.metal"
#include "kernels/moe/gpu.h"

// clang-format off
#define MF_SILU_BUFFERS(X)                           \
  X(silu, const device Bits, gate, moe::kGate, gate) \
  X(silu, const device Bits, up, moe::kUp, up)       \
  X(silu, device Bits, product, moe::kProduct, product)

MF_SILU_BUFFERS(MF_FLAG)

template <typename T, typename Bits>
[[kernel]] void silu_mul_kernel(
    MF_SILU_BUFFERS(MF_PARAMETER)
    const constant moe::SiluArgs& args [[buffer(moe::kSiluBuffers)]],
    uint item [[thread_position_in_grid]]) {
  moe::SiluBuffers<T> buffers;
  MF_SILU_BUFFERS(MF_COLLECT)
  const moe::Options options = {constant_0, constant_1};
  moe::silu_mul_thread<T>(buffers, args, options, item);
}

MF_ENTRIES("silu_mul", silu_mul_kernel)

#define MF_SUM_BUFFERS(X)                                               \
  X(sum, const device Bits, experts, moe::kExperts, experts)            \
  X(sum, const device Bits, routing, moe::kRouting, routing)            \
  X(sum, const device Bits, residual, moe::kResidual, residual)         \
  X(sum, const device Bits, norm_weight, moe::kNormWeight, norm_weight) \
  X(sum, device Bits, sum, moe::kSum, sum)                              \
  X(sum, device Bits, normed, moe::kNormed, normed)

MF_SUM_BUFFERS(MF_FLAG)

template <typename T, typename Bits>
[[kernel]] void weighted_sum_kernel(
    MF_SUM_BUFFERS(MF_PARAMETER)
    const constant moe::SumArgs& args [[buffer(moe::kSumBuffers)]],
    threadgroup float* partial [[threadgroup(0), function_constant(has_threadgroup_memory)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_position_in_threadgroup]]) {
  moe::SumBuffers<T> buffers;
  MF_SUM_BUFFERS(MF_COLLECT)
  const moe::Options options = {constant_0, constant_1};
  moe::weighted_sum_thread<T>(
      buffers, args, options, group, tid, has_threadgroup_memory ? partial : nullptr);
}

MF_ENTRIES("weighted_sum", weighted_sum_kernel)
// clang-format on
