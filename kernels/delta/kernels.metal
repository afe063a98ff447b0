// The Metal entry point of the gated delta step. It only collects what the shared body takes.
#include "kernels/common/entry.metal"
#include "kernels/delta/gpu.h"

// clang-format off
#define MF_DELTA_PART(X, n)                                                  \
  X(delta, const device Bits, input_##n, delta::kInputs + n, inputs[n])      \
  X(delta, const device Bits, window_##n, delta::kWindows + n, windows[n])   \
  X(delta, const device Bits, taps_##n, delta::kTaps + n, taps[n])           \
  X(delta, device Bits, next_window_##n, delta::kNextWindows + n, next_windows[n])

#define MF_DELTA_BUFFERS(X)                                                    \
  MF_DELTA_PART(X, 0)                                                          \
  MF_DELTA_PART(X, 1)                                                          \
  MF_DELTA_PART(X, 2)                                                          \
  X(delta, const device uint8_t, a, delta::kA, a)                              \
  X(delta, const device uint8_t, b, delta::kB, b)                              \
  X(delta, const device uint8_t, z, delta::kZ, z)                              \
  X(delta, const device uint8_t, a_log, delta::kALog, a_log)                   \
  X(delta, const device uint8_t, dt_bias, delta::kDtBias, dt_bias)             \
  X(delta, const device uint8_t, norm_weight, delta::kNormWeight, norm_weight) \
  X(delta, const device uint8_t, mask, delta::kMask, mask)                     \
  X(delta, const device uint32_t, state, delta::kState, state)                 \
  X(delta, device Bits, out, delta::kOut, out)                                 \
  X(delta, device uint32_t, next_state, delta::kNextState, next_state)

MF_DELTA_BUFFERS(MF_FLAG)

template <typename T, typename Bits>
[[kernel]] void gated_delta_kernel(
    MF_DELTA_BUFFERS(MF_PARAMETER)
    const constant delta::Args& args [[buffer(delta::kBuffers)]],
    threadgroup float4* memory [[threadgroup(0)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_position_in_threadgroup]]) {
  delta::Buffers<T> buffers;
  MF_DELTA_BUFFERS(MF_COLLECT)
  const delta::Options options = {constant_0, constant_1, constant_2, constant_3};
  delta::step_thread<T>(buffers, args, options, group, tid, (threadgroup float*)memory);
}

MF_ENTRIES("gated_delta", gated_delta_kernel)
// clang-format on
