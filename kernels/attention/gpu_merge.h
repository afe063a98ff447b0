// Merges the spans of the sequences that were split, on Metal and CUDA.
#pragma once

#include "kernels/attention/gpu.h"

namespace mlx_fused {
namespace attention {

// Four of a head's sums, over some of its spans.
struct Partial {
  Softmax softmax;
  float sums[4];
};
static_assert(sizeof(Partial) == kPartialBytes, "host and device must agree");

MF_FUNC void add_partial(MF_THREAD Partial& all, Partial one) {
  const Rescales rescales = merge(all.softmax, one.softmax);
  MF_UNROLL
  for (uint32_t i = 0; i < 4; ++i) {
    all.sums[i] = Scalar::fma(all.sums[i], rescales.own, one.sums[i] * rescales.other);
  }
}

// The same for the first `count` of kSpansAtOnce, of which the others repeat the last. It finds the
// highest running maximum first, so that no exponential waits for the one before.
MF_FUNC void add_partials(MF_THREAD Partial& all, const MF_THREAD Partial* some, uint32_t count) {
  Partial sum = {{lowest_max(), 0.0f}, {}};
  MF_UNROLL
  for (uint32_t s = 0; s < kSpansAtOnce; ++s) {
    sum.softmax.running_max = Scalar::max(sum.softmax.running_max, some[s].softmax.running_max);
  }
  MF_UNROLL
  for (uint32_t s = 0; s < kSpansAtOnce; ++s) {
    const float rescale = Scalar::exp2(some[s].softmax.running_max - sum.softmax.running_max);
    if (s < count) {
      sum.softmax.total = Scalar::fma(some[s].softmax.total, rescale, sum.softmax.total);
      MF_UNROLL
      for (uint32_t i = 0; i < 4; ++i) {
        sum.sums[i] = Scalar::fma(some[s].sums[i], rescale, sum.sums[i]);
      }
    }
  }
  add_partial(all, sum);
}

// The spans of one SIMD group, of a head whose first span is in `slot`: kSpansAtOnce of them from
// `spans.begin` on, and again after those of all mergers.
MF_FUNC Partial add_spans(
    const MF_DEVICE float* partials,
    const MF_CONSTANT Args& a,
    uint32_t slot,
    uint32_t head,
    uint32_t feature,
    Range spans) {
  const int64_t stride = partial_offset(a, 1, 0);
  Partial all = {{lowest_max(), 0.0f}, {}};
  MF_NO_UNROLL
  for (uint32_t first = spans.begin; first < spans.end; first += kSpansAtOnce * kMergers) {
    const MF_DEVICE float* from = partials + partial_offset(a, slot + first, head);
    Partial some[kSpansAtOnce];
    MF_UNROLL
    for (uint32_t s = 0; s < kSpansAtOnce; ++s) {
      const Run<Float32, 4> sums =
          read_whole<Float32, 4>((const MF_DEVICE uint32_t*)from + feature);
      const Run<Float32, 2> softmax =
          read_whole<Float32, 2>((const MF_DEVICE uint32_t*)from + a.splitting.pitch - 4);
      const Partial one = {
          {element(softmax, 0), element(softmax, 1)},
          {element(sums, 0), element(sums, 1), element(sums, 2), element(sums, 3)}};
      some[s] = one;
      // Past the last span, load it again: that costs less than a branch between the loads.
      from += first + s + 1 < spans.end ? stride : 0;
    }
    add_partials(all, some, spans.end - first);
  }
  return all;
}

// A threadgroup takes kMergeFeatures features of one query head of one sequence. Its SIMD groups
// share out the spans, and the first of them adds up what they have found.
template <typename T>
MF_FUNC void merge_thread(
    const MF_THREAD Buffers<T>& b,
    const MF_CONSTANT Args& a,
    uint3 group,
    uint32_t tid,
    MF_SHARED Partial* found) {
  const Sequence sequence = read_sequence(b.indices, a.batch, group.y + 1);
  const Range spans = {tid / kSimdWidth * kSpansAtOnce, spans_of(a, sequence).count};
  const uint32_t heads = a.kv_heads.value * a.group.value;
  const uint32_t feature = group.z * kMergeFeatures + tid % kSimdWidth * 4;
  const uint32_t queries = spans.end > 1 ? sequence.queries : 0;
  for (Column column = {group.x / heads, group.x % heads}; column.query < queries;
       column.query += a.partition.workers) {
    if (feature < a.v_size) {
      const uint32_t slot = first_slot_of(a.splitting, sequence) + column.query * spans.end;
      found[tid] = add_spans(b.partials, a, slot, column.head, feature, spans);
    }
    synchronize_threadgroup();
    if (feature < a.v_size && tid < kSimdWidth) {
      Partial all = found[tid];
      MF_NO_UNROLL
      for (uint32_t other = 1; other < mergers_for(spans.end); ++other) {
        add_partial(all, found[other * kSimdWidth + tid]);
      }
      write_output<T, 4>(
          b, a, sequence, column, all.softmax, a.batch.left_to_prior != 0, feature, all.sums);
    }
    synchronize_threadgroup();
  }
}

}  // namespace attention
}  // namespace mlx_fused
