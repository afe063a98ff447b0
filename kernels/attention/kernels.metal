// The Metal entry points of paged_attention. They only collect what the shared bodies take.
#include "kernels/attention/gpu_merge.h"
#include "kernels/common/entry.metal"

// clang-format off
#define MF_ATTENTION_BUFFERS(X)                                                             \
  X(attend, const device uint8_t, kv_lens, attention::kKvLens, indices.kv_lens)             \
  X(attend, const device uint8_t, cu_seqlens, attention::kCuSeqlens, indices.cu_seqlens)    \
  X(attend, const device uint8_t, kv_starts, attention::kKvStarts, indices.kv_starts)       \
  X(attend, const device uint8_t, kv_ends, attention::kKvEnds, indices.kv_ends)             \
  X(attend, const device uint8_t, block_table, attention::kBlockTable, indices.block_table) \
  X(attend, const device Bits, q, attention::kQ, q)                                         \
  X(attend, const device Bits, qv, attention::kQv, qv)                                      \
  X(attend, const device Bits, sinks, attention::kSinks, sinks)                             \
  X(attend, const device Bits, prior, attention::kPrior, prior)                             \
  X(attend, const device float, prior_lse, attention::kPriorLse, prior_lse)                 \
  X(attend, const device Bits, k_pool, attention::kKPool, k_pool.rows)                      \
  X(attend, const device Bits, k_scales, attention::kKScales, k_pool.scales)                \
  X(attend, const device Bits, k_biases, attention::kKBiases, k_pool.biases)                \
  X(attend, const device Bits, v_pool, attention::kVPool, v_pool.rows)                      \
  X(attend, const device Bits, v_scales, attention::kVScales, v_pool.scales)                \
  X(attend, const device Bits, v_biases, attention::kVBiases, v_pool.biases)                \
  X(attend, device Bits, out, attention::kOut, out)                                         \
  X(attend, device float, lse, attention::kLse, lse)                                        \
  X(attend, device float, partials, attention::kPartials, partials)

MF_ATTENTION_BUFFERS(MF_FLAG)

template <typename T, typename Bits, int kFeatures, int kColumns>
[[kernel]] void attend_kernel(
    MF_ATTENTION_BUFFERS(MF_PARAMETER)
    const constant attention::Args& args [[buffer(attention::kBuffers)]],
    threadgroup uint4* memory [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  attention::Buffers<T> buffers;
  MF_ATTENTION_BUFFERS(MF_COLLECT)
  const attention::Options options = {
      constant_0, constant_1, constant_2, constant_3, constant_4, constant_5, constant_6, constant_7};
  attention::attend_thread<attention::Shape<T, kFeatures, kColumns>>(
      buffers, args, options, group, simdgroup * kSimdWidth + lane, memory);
}

#define MF_SHAPE_ENTRIES(features, columns, registers)                                             \
  MF_ENTRY(MF_SHAPE_NAME(features, columns) "_float32", attend_kernel<Float32, uint32_t, features, columns>) \
  MF_ENTRY(MF_SHAPE_NAME(features, columns) "_float16", attend_kernel<Float16, uint16_t, features, columns>) \
  MF_ENTRY(MF_SHAPE_NAME(features, columns) "_bfloat16", attend_kernel<BFloat16, uint16_t, features, columns>)

MF_SHAPES_FOR_ANY_GPU(MF_SHAPE_ENTRIES)

template <typename T, typename Bits>
[[kernel]] void merge_spans_kernel(
    MF_ATTENTION_BUFFERS(MF_PARAMETER)
    const constant attention::Args& args [[buffer(attention::kBuffers)]],
    threadgroup attention::Partial* found [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]],
    uint3 position [[thread_position_in_threadgroup]]) {
  attention::Buffers<T> buffers;
  MF_ATTENTION_BUFFERS(MF_COLLECT)
  attention::merge_thread<T>(buffers, args, group, position.x, found);
}

MF_ENTRIES("merge_spans", merge_spans_kernel)
// clang-format on
