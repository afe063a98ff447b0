// The Metal entry point of the router. It only collects what the shared body takes.
#include "kernels/common/entry.metal"
#include "kernels/router/gpu.h"

// clang-format off
#define MF_ROUTE_BUFFERS(X)                                                        \
  X(route, const device uint8_t, logits, router::kLogits, logits)                  \
  X(route, const device uint8_t, logit_bias, router::kLogitBias, logit_bias)       \
  X(route, const device uint8_t, bias, router::kBias, bias)                        \
  X(route, const device uint8_t, expert_scale, router::kExpertScale, expert_scale) \
  X(route, device uint32_t, indices, router::kIndices, indices)                    \
  X(route, device float, weights, router::kWeights, weights)

MF_ROUTE_BUFFERS(MF_FLAG)

[[kernel]] void route(
    MF_ROUTE_BUFFERS(MF_PARAMETER)
    const constant router::Args& args [[buffer(router::kBuffers)]],
    threadgroup uint32_t* memory [[threadgroup(0)]],
    uint token [[threadgroup_position_in_grid]],
    uint tid [[thread_position_in_threadgroup]],
    uint threads [[threads_per_threadgroup]]) {
  router::Buffers buffers;
  MF_ROUTE_BUFFERS(MF_COLLECT)
  router::route_thread(buffers, args, token, tid, threads, memory);
}
// clang-format on
