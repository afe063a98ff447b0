// Quantizes a head that its lanes have gathered in threadgroup memory, in the order of its
// features. Lane i now owns chunks 2i and 2i + 1, so that the lanes of a group are neighbours.
#pragma once

#include "kernels/common/gpu/chunk.h"
#include "kernels/paged/address.h"
#include "kernels/paged/affine.h"
#include "kernels/paged/hadamard.h"

namespace mlx_fused {

// What a lane quantizes.
template <typename T>
struct LaneValues {
  enum : uint32_t { kLength = 2 * T::kWidth };
  float at[kLength];
};

// `chunks` are the lane's own.
template <typename T>
MF_FUNC LaneValues<T> lane_values(
    const MF_SHARED uint4* chunks, const MF_CONSTANT PoolArgs& a, uint32_t lane) {
  typedef LaneValues<T> L;
  L x = {};
  if (!a.has_hadamard) {
    MF_UNROLL
    for (uint32_t c = 0; c < 2; ++c) {
      const Values<T> own = unpack<T>(as_chunk(chunks[c]));
      MF_UNROLL
      for (uint32_t i = 0; i < T::kWidth; ++i) {
        x.at[c * T::kWidth + i] = own.at[i];
      }
    }
    return x;
  }
  const uint32_t lanes = (1u << a.log2_group_size) / L::kLength;
  const uint32_t rank = lane & (lanes - 1);
  chunks -= 2 * rank;
  MF_NO_UNROLL
  for (uint32_t other = 0; other < lanes; ++other) {
    const float weight = hadamard_weight(a.log2_group_size, rank, other);
    MF_UNROLL
    for (uint32_t c = 0; c < 2; ++c) {
      const Values<T> theirs = unpack<T>(as_chunk(chunks[2 * other + c]));
      MF_UNROLL
      for (uint32_t i = 0; i < T::kWidth; ++i) {
        x.at[c * T::kWidth + i] = Scalar::fma(weight, theirs.at[i], x.at[c * T::kWidth + i]);
      }
    }
  }
  hadamard_within<L::kLength>(x.at);
  return x;
}

// Notes the lowest and the highest value.
template <typename T>
MF_FUNC void note_range(LaneValues<T> x, MF_SHARED float* range) {
  float lowest = x.at[0];
  float highest = lowest;
  MF_UNROLL
  for (uint32_t i = 1; i < LaneValues<T>::kLength; ++i) {
    lowest = Scalar::min(lowest, x.at[i]);
    highest = Scalar::max(highest, x.at[i]);
  }
  range[0] = lowest;
  range[1] = highest;
}

// `range` is this lane's own, among those of its neighbours.
template <typename T>
MF_FUNC void quantize_lane(
    LaneValues<T> x,
    const MF_SHARED float* range,
    PoolBuffers<T> pool,
    const MF_CONSTANT PoolArgs& a,
    Place place,
    uint32_t head,
    uint32_t lane) {
  typedef typename T::Bits Bits;
  const uint32_t first = 2 * lane * T::kWidth;
  const uint32_t lanes = (1u << a.log2_group_size) / (2 * T::kWidth);
  const uint32_t rank = lane & (lanes - 1);
  range -= 2 * rank;
  float lowest = range[0];
  float highest = range[1];
  MF_NO_UNROLL
  for (uint32_t i = 1; i < lanes; ++i) {
    lowest = Scalar::min(lowest, range[2 * i]);
    highest = Scalar::max(highest, range[2 * i + 1]);
  }
  const Affine affine = fit_affine(lowest, highest, a.bits);
  if (rank == 0) {
    const uint32_t group = first >> a.log2_group_size;
    pool.scales[row_offset(a.scales, place, head) + group * a.scales.feature] =
        Bits(narrow(T(), affine.scale, 0.0f));
    pool.biases[row_offset(a.biases, place, head) + group * a.biases.feature] =
        Bits(narrow(T(), affine.bias, 0.0f));
  }

  // Four codes at a time, the first in the low bits.
  const uint32_t fours = T::kWidth / 2;
  uint32_t packed[fours] = {};
  MF_UNROLL
  for (uint32_t i = 0; i < LaneValues<T>::kLength; ++i) {
    packed[i / 4] |= encode<Scalar>(x.at[i], affine) << i % 4 * a.bits;
  }
  MF_DEVICE uint32_t* words = (MF_DEVICE uint32_t*)pool.rows + row_offset(a.rows, place, head) +
      first * a.bits / 32 * a.rows.feature;
  MF_UNROLL
  for (uint32_t q = 0; q < fours; q += 2) {
    if (a.bits == 8) {
      words[q * a.rows.feature] = packed[q];
      words[(q + 1) * a.rows.feature] = packed[q + 1];
    } else {
      words[q / 2 * a.rows.feature] = packed[q] | packed[q + 1] << 16;
    }
  }
}

}  // namespace mlx_fused
