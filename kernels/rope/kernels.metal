// The Metal entry points of the RoPE family. They only collect what the shared bodies take.
#include "kernels/common/entry.metal"
#include "kernels/rope/gpu.h"

// clang-format off
#define MF_ROPE_BUFFERS(X)                                                           \
  X(rope, const device uint8_t, positions, rope::kPositions, indices.positions)      \
  X(rope, const device uint8_t, slots, rope::kSlots, indices.slots)                  \
  X(rope, const device uint8_t, offsets, rope::kOffsets, indices.offsets)            \
  X(rope, const device uint8_t, seqlens, rope::kSeqlens, indices.seqlens)            \
  X(rope, const device uint8_t, cu_seqlens, rope::kCuSeqlens, indices.cu_seqlens)    \
  X(rope, const device uint8_t, block_table, rope::kBlockTable, indices.block_table) \
  X(rope, const device uint8_t, angles, rope::kAngles, angles)                       \
  X(rope, const device Bits, q, rope::kQ, q)                                         \
  X(rope, const device Bits, k, rope::kK, k)                                         \
  X(rope, const device Bits, v, rope::kV, v)                                         \
  X(rope, const device Bits, q_norm, rope::kQNorm, q_norm)                           \
  X(rope, const device Bits, k_norm, rope::kKNorm, k_norm)                           \
  X(rope, const device Bits, q_bias, rope::kQBias, q_bias)                           \
  X(rope, const device Bits, k_bias, rope::kKBias, k_bias)                           \
  X(rope, const device Bits, v_bias, rope::kVBias, v_bias)                           \
  X(rope, const device uint8_t, recent_slots, rope::kRecentSlots, recent_slots)      \
  X(rope, device Bits, k_pool, rope::kKPool, k_pool.rows)                            \
  X(rope, device Bits, k_scales, rope::kKScales, k_pool.scales)                      \
  X(rope, device Bits, k_biases, rope::kKBiases, k_pool.biases)                      \
  X(rope, device Bits, v_pool, rope::kVPool, v_pool.rows)                            \
  X(rope, device Bits, v_scales, rope::kVScales, v_pool.scales)                      \
  X(rope, device Bits, v_biases, rope::kVBiases, v_pool.biases)                      \
  X(rope, device Bits, k_recent, rope::kKRecent, k_recent)                           \
  X(rope, device Bits, v_recent, rope::kVRecent, v_recent)                           \
  X(rope, device Bits, q_out, rope::kQOut, q_out)                                    \
  X(rope, device Bits, k_out, rope::kKOut, k_out)

MF_ROPE_BUFFERS(MF_FLAG)

template <typename T, typename Bits>
[[kernel]] void rope_kernel(
    MF_ROPE_BUFFERS(MF_PARAMETER)
    const constant rope::RopeArgs& args [[buffer(rope::kRopeBuffers)]],
    threadgroup uint4* memory [[threadgroup(0), function_constant(has_threadgroup_memory)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_position_in_threadgroup]]) {
  rope::RopeBuffers<T> buffers;
  MF_ROPE_BUFFERS(MF_COLLECT)
  const rope::Options options = {
      constant_0, constant_1, constant_2, constant_3, constant_4, constant_5, constant_6, constant_7};
  rope::rope_thread<T>(
      buffers, args, options, group, tid, has_threadgroup_memory ? memory : nullptr);
}

MF_ENTRIES("rope", rope_kernel)

#define MF_LOCATE_BUFFERS(X)                                                           \
  X(locate, const device uint8_t, seqlens, rope::kSeqlens, indices.seqlens)            \
  X(locate, const device uint8_t, cu_seqlens, rope::kCuSeqlens, indices.cu_seqlens)    \
  X(locate, const device uint8_t, block_table, rope::kBlockTable, indices.block_table) \
  X(locate, device int32_t, positions, rope::kPositionsOut, positions_out)             \
  X(locate, device int32_t, slots, rope::kSlotsOut, slots_out)

MF_LOCATE_BUFFERS(MF_FLAG)

[[kernel]] void locate_tokens(
    MF_LOCATE_BUFFERS(MF_PARAMETER)
    const constant rope::LocateArgs& args [[buffer(rope::kLocateBuffers)]],
    uint token [[thread_position_in_grid]]) {
  rope::LocateBuffers buffers = {};
  MF_LOCATE_BUFFERS(MF_COLLECT)
  rope::locate_token(buffers, args, token);
}
// clang-format on
