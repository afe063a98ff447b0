// The body of the gather on Metal and CUDA.
#pragma once

#include "kernels/blocks/gather.h"
#include "kernels/common/gpu/chunk.h"
#include "kernels/paged/hadamard.h"

namespace mlx_fused {
namespace blocks {

// The features of a chunk are in one group, and their codes are in one or two words.
template <typename T>
MF_FUNC Values<T> dequantize_chunk(
    PoolInputs<T> pool,
    const MF_CONSTANT PoolArgs& a,
    uint32_t bits,
    Place place,
    uint32_t head,
    uint32_t first) {
  const uint32_t group = first >> a.log2_group_size;
  const int64_t scale_at = row_offset(a.scales, place, head) + group * a.scales.feature;
  const int64_t bias_at = row_offset(a.biases, place, head) + group * a.biases.feature;
  const float scale = widen(T(), pool.scales[scale_at], 0);
  const float bias = widen(T(), pool.biases[bias_at], 0);
  const MF_DEVICE uint32_t* words =
      (const MF_DEVICE uint32_t*)pool.rows + row_offset(a.rows, place, head);
  Values<T> values;
  MF_UNROLL
  for (uint32_t i = 0; i < T::kWidth; ++i) {
    const uint32_t bit = (first + i) * bits;
    const uint32_t code = words[bit / 32 * a.rows.feature] >> bit % 32 & ((1u << bits) - 1);
    values.at[i] = Scalar::fma(float(code), scale, bias);
  }
  return values;
}

// The same for a pool that holds the transform of each group.
template <typename T>
MF_FUNC Values<T> transform_chunk_back(
    PoolInputs<T> pool,
    const MF_CONSTANT PoolArgs& a,
    uint32_t bits,
    Place place,
    uint32_t head,
    uint32_t first) {
  const uint32_t chunks = (1u << a.log2_group_size) / T::kWidth;
  const uint32_t own = first / T::kWidth & (chunks - 1);
  Values<T> sums = {};
  MF_NO_UNROLL
  for (uint32_t other = 0; other < chunks; ++other) {
    const Values<T> theirs =
        dequantize_chunk<T>(pool, a, bits, place, head, first + (other - own) * T::kWidth);
    const float weight = hadamard_weight(a.log2_group_size, own, other);
    MF_UNROLL
    for (uint32_t i = 0; i < T::kWidth; ++i) {
      sums.at[i] = Scalar::fma(weight, theirs.at[i], sums.at[i]);
    }
  }
  hadamard_within<T::kWidth>(sums.at);
  return sums;
}

// A thread has one chunk of one row. A threadgroup's y is its head, and its z is its sequence.
template <typename T>
MF_FUNC void gather_thread(
    GatherBuffers<T> b,
    const MF_CONSTANT GatherArgs& a,
    GatherOptions options,
    uint3 group,
    uint32_t tid) {
  const uint32_t item = group.x * kMaxThreads + tid;
  const uint32_t column = divide(item, a.chunks);
  if (column >= a.columns) {
    return;
  }
  const uint32_t first = (item - column * a.chunks.value) * T::kWidth;
  const uint32_t count = smaller(uint32_t(T::kWidth), a.size - first);
  const Place place = place_of_column<T>(b, a, group.z, column);
  Chunk chunk = {{0, 0, 0, 0}};
  if (place.block != kNowhere && options.bits != 0) {
    const Place recent = recent_place_of_column<T>(b, a, group.z, column);
    if (recent.block != kNowhere) {
      const int64_t stride = feature_stride(a.recent.rows.feature, options.access);
      const int64_t at = row_offset(a.recent.rows, recent, group.y) + first * stride;
      chunk = load<T>(b.recent_rows + at, stride, count, options.access);
    } else if (a.pool.has_hadamard) {
      chunk = pack<T>(transform_chunk_back<T>(b.pool, a.pool, options.bits, place, group.y, first));
    } else {
      chunk = pack<T>(dequantize_chunk<T>(b.pool, a.pool, options.bits, place, group.y, first));
    }
  } else if (place.block != kNowhere) {
    const int64_t stride = feature_stride(a.pool.rows.feature, options.access);
    const int64_t at = row_offset(a.pool.rows, place, group.y) + first * stride;
    chunk = load<T>(b.pool.rows + at, stride, count, options.access);
  }
  store<T>(
      b.dense + dense_offset(a, group.z, group.y, column) + first, 1, count, options.access, chunk);
}

}  // namespace blocks
}  // namespace mlx_fused
