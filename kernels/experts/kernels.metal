// The Metal entry points of the experts. They only collect what the shared bodies take.
#include "kernels/common/entry.metal"
#include "kernels/experts/gpu.h"

// clang-format off
#define MF_MATRIX_PART(X, Type, name, role, part, field)                                   \
  X(experts, const device Type, name##_##field,                                            \
    uint(experts::kMatrices) + uint(experts::role) * experts::kParts + uint(experts::part), \
    matrices[experts::role].field)

#define MF_MATRIX(X, name, role)                          \
  MF_MATRIX_PART(X, uint8_t, name, role, kWeight, weight) \
  MF_MATRIX_PART(X, uint8_t, name, role, kScales, scales) \
  MF_MATRIX_PART(X, Bits, name, role, kBiases, biases)    \
  MF_MATRIX_PART(X, Bits, name, role, kBias, bias)

#define MF_EXPERTS_BUFFERS(X)                                                         \
  X(experts, const device Bits, row, experts::kRow, row)                              \
  X(experts, const device uint8_t, indices, experts::kIndices, indices)               \
  X(experts, const device uint8_t, weights, experts::kWeights, weights)               \
  X(experts, const device uint8_t, shared_logit, experts::kSharedLogit, shared_logit) \
  X(experts, device float, hidden, experts::kHidden, hidden)                          \
  X(experts, const device Bits, norm_weight, experts::kNormWeight, norm_weight)       \
  X(experts, const device Bits, residual, experts::kLinearResidual, linear_residual)  \
  X(experts, device Bits, normed, experts::kNormed, normed)                           \
  X(experts, device Bits, out_0, uint(experts::kOut) + 0, out[0])                     \
  X(experts, device Bits, out_1, uint(experts::kOut) + 1, out[1])                     \
  X(experts, device Bits, out_2, uint(experts::kOut) + 2, out[2])                     \
  X(experts, device Bits, out_3, uint(experts::kOut) + 3, out[3])                     \
  MF_MATRIX(X, routed, kRouted)                                                       \
  MF_MATRIX(X, shared, kShared)                                                       \
  MF_MATRIX(X, routed_gate, kRoutedGate)                                              \
  MF_MATRIX(X, shared_gate, kSharedGate)

MF_EXPERTS_BUFFERS(MF_FLAG)

template <typename T, typename Bits>
[[kernel]] void experts_up_kernel(
    MF_EXPERTS_BUFFERS(MF_PARAMETER)
    const constant experts::Args& args [[buffer(experts::kBuffers)]],
    threadgroup float* partial [[threadgroup(0)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_position_in_threadgroup]]) {
  experts::Buffers<T> buffers;
  MF_EXPERTS_BUFFERS(MF_COLLECT)
  const experts::Options options = {constant_0, constant_1};
  experts::up_thread<T>(buffers, args, options, group, tid, partial);
}

MF_ENTRIES("experts_up", experts_up_kernel)

template <typename T, typename Bits>
[[kernel]] void experts_down_kernel(
    MF_EXPERTS_BUFFERS(MF_PARAMETER)
    const constant experts::Args& args [[buffer(experts::kBuffers)]],
    threadgroup float* partial [[threadgroup(0)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_position_in_threadgroup]],
    uint threads [[threads_per_threadgroup]]) {
  experts::Buffers<T> buffers;
  MF_EXPERTS_BUFFERS(MF_COLLECT)
  const experts::Options options = {constant_0, constant_1};
  experts::down_thread<T>(buffers, args, options, group, tid, threads, partial);
}

MF_ENTRIES("experts_down", experts_down_kernel)

template <typename T, typename Bits>
[[kernel]] void linear_kernel(
    MF_EXPERTS_BUFFERS(MF_PARAMETER)
    const constant experts::Args& args [[buffer(experts::kBuffers)]],
    threadgroup float* partial [[threadgroup(0)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_position_in_threadgroup]],
    uint threads [[threads_per_threadgroup]]) {
  experts::Buffers<T> buffers;
  MF_EXPERTS_BUFFERS(MF_COLLECT)
  const experts::Options options = {constant_0, constant_1};
  experts::linear_thread<T>(buffers, args, options, group, tid, threads, partial);
}

MF_ENTRIES("linear", linear_kernel)
// clang-format on
