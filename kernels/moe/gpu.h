// The bodies of the mixture-of-experts epilogue on Metal and CUDA.
#pragma once

#include "kernels/common/activations.h"
#include "kernels/common/gpu/chunk.h"
#include "kernels/moe/args.h"

namespace mlx_fused {
namespace moe {

template <typename T>
MF_FUNC void silu_mul_thread(
    SiluBuffers<T> b, const MF_CONSTANT SiluArgs& a, Options options, uint32_t item) {
  if (item >= a.items) {
    return;
  }
  const uint32_t row = divide(item, a.chunks);
  const uint32_t first = (item - row * a.chunks.value) * T::kWidth;
  const uint32_t count = smaller(T::kWidth, a.width - first);
  // A single contiguous row may end in part of a chunk.
  const uint32_t access = count == T::kWidth ? options.access : uint32_t(kByElement);
  const int64_t gate_at = offset_of(a.rows, kGate, row) + first * a.gate_feature;
  const int64_t up_at = offset_of(a.rows, kUp, row) + first * a.up_feature;
  const Chunk gate_chunk = load<T>(b.gate + gate_at, a.gate_feature, count, access);
  const Chunk up_chunk = load<T>(b.up + up_at, a.up_feature, count, access);

  const Values<T> gate = unpack<T>(gate_chunk);
  Values<T> x = unpack<T>(up_chunk);
  MF_UNROLL
  for (uint32_t i = 0; i < T::kWidth; ++i) {
    x.at[i] *= silu<Scalar>(gate.at[i]);
  }
  store<T>(b.product + int64_t(row) * a.width + first, 1, count, access, pack<T>(x));
}

enum : uint32_t { kExpertsInFlight = 4 };

// The sum for `count` features of one token, from feature `first` on.
template <typename T>
MF_FUNC Chunk weighted_chunk(
    SumBuffers<T> b,
    const MF_CONSTANT SumArgs& a,
    uint32_t token,
    uint32_t first,
    uint32_t count,
    uint32_t access) {
  const int64_t residual_at = offset_of(a.tokens, kResidual, token) + first * a.residual_feature;
  const int64_t experts_at = offset_of(a.tokens, kExperts, token) + first * a.expert_feature;
  const int64_t routing_at = offset_of(a.tokens, kRouting, token);
  Values<T> sum = unpack<T>(
      load<T>(b.residual + residual_at, a.residual_feature, a.has_residual ? count : 0, access));
  for (uint32_t batch = 0; batch < a.experts; batch += kExpertsInFlight) {
    Chunk chunks[kExpertsInFlight];
    float weights[kExpertsInFlight];
    MF_UNROLL
    for (uint32_t s = 0; s < kExpertsInFlight; ++s) {
      // Past the last expert, load it again: that costs less than a branch between the loads.
      const uint32_t expert = smaller(batch + s, a.experts - 1);
      chunks[s] = load<T>(
          b.experts + experts_at + expert * a.expert_stride, a.expert_feature, count, access);
      weights[s] = a.routing.type == kNoWeights
          ? 1.0f
          : load_weight<T>(b.routing, a.routing, routing_at + expert * a.routing.stride);
    }
    MF_UNROLL
    for (uint32_t s = 0; s < kExpertsInFlight; ++s) {
      if (batch + s < a.experts) {
        const Values<T> x = unpack<T>(chunks[s]);
        MF_UNROLL
        for (uint32_t i = 0; i < T::kWidth; ++i) {
          sum.at[i] = Scalar::fma(weights[s], x.at[i], sum.at[i]);
        }
      }
    }
  }
  return pack<T>(sum);
}

// With the norm, one threadgroup holds a whole token, and normalises the rounded sum. `partial`
// then has a float for each SIMD group.
template <typename T>
MF_FUNC void weighted_sum_thread(
    SumBuffers<T> b,
    const MF_CONSTANT SumArgs& a,
    Options options,
    uint32_t group,
    uint32_t tid,
    MF_SHARED float* partial) {
  const uint32_t access = options.access;
  const uint32_t token = divide(group, a.tiles);
  const uint32_t begin = ((group - token * a.tiles.value) * a.threads + tid) * T::kWidth;
  const uint32_t step = a.tiles.value * a.threads * T::kWidth;
  const int64_t row = int64_t(token) * a.width;

  float squares = 0.0f;
  Chunk last = {{0, 0, 0, 0}};
  for (uint32_t first = begin; first < a.width; first += step) {
    const uint32_t count =
        access == kWhole ? uint32_t(T::kWidth) : smaller(T::kWidth, a.width - first);
    last = weighted_chunk<T>(b, a, token, first, count, access);
    store<T>(b.sum + row + first, 1, count, access, last);
    if (options.norm) {
      Values<T> x = unpack<T>(last);
      MF_UNROLL
      for (uint32_t i = 0; i < T::kWidth; ++i) {
        x.at[i] = i < count ? x.at[i] : 0.0f;  // An infinite weight makes the padding NaN.
      }
      squares = add_squares<T>(squares, x);
    }
  }
  if (!options.norm) {
    return;
  }

  squares = sum_over_simdgroup(squares);
  if (tid % kSimdWidth == 0) {
    partial[tid / kSimdWidth] = squares;
  }
  synchronize_threadgroup();
  float total = 0.0f;
  for (uint32_t i = 0; i < a.threads / kSimdWidth; ++i) {
    total += partial[i];
  }
  const float factor = inverse_rms(total, a.width, a.norm_eps);

  // A thread reads back only what it wrote itself, and still holds its last chunk.
  for (uint32_t first = begin; first < a.width; first += step) {
    const uint32_t count =
        access == kWhole ? uint32_t(T::kWidth) : smaller(T::kWidth, a.width - first);
    Chunk sum = last;
    if (first + step < a.width) {
      sum = load<T>(b.sum + row + first, 1, count, access);
    }
    const Values<T> weights = load_weights<T>(b.norm_weight, a.norm, first, count, access);
    const Chunk normed = pack<T>(normalize<T>(unpack<T>(sum), factor, weights));
    store<T>(b.normed + row + first, 1, count, access, normed);
  }
}

}  // namespace moe
}  // namespace mlx_fused
