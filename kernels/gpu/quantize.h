// Quantizes a head that its lanes have gathered in threadgroup memory.
#pragma once

#include "kernels/formulas.h"
#include "kernels/gpu/chunk.h"
#include "kernels/locate.h"

namespace mlx_fused {

// Lane `lane` encodes chunks 2 * lane and 2 * lane + 1 of `row`. It scans their whole group for the
// range itself, which is cheaper than another barrier.
template <typename T>
MF_FUNC void quantize_lane(
    const MF_SHARED uint4* row,
    PoolBuffers<T> pool,
    const MF_CONSTANT Part& part,
    Place place,
    uint32_t head,
    uint32_t lane) {
  typedef typename T::Bits Bits;
  const uint32_t first = 2 * lane * T::kWidth;
  if (first >= part.size) {
    return;
  }
  const uint32_t group_start = first & ~(part.group_size - 1);
  float lowest = Scalar::nan();
  float highest = Scalar::nan();
  for (uint32_t at = group_start; at < group_start + part.group_size; at += T::kWidth) {
    const Values<T> x = unpack<T>(as_chunk(row[at / T::kWidth]));
    MF_UNROLL
    for (uint32_t i = 0; i < T::kWidth; ++i) {
      lowest = Scalar::min(lowest, x.at[i]);
      highest = Scalar::max(highest, x.at[i]);
    }
  }
  const Affine affine = fit_affine(lowest, highest, part.bits);
  if (first == group_start) {
    const uint32_t group = first / part.group_size;
    pool.scales[row_offset(part.scales, place, head) + group * part.scales.feature] =
        Bits(narrow(T(), affine.scale, 0.0f));
    pool.biases[row_offset(part.biases, place, head) + group * part.biases.feature] =
        Bits(narrow(T(), affine.bias, 0.0f));
  }

  // Four codes at a time, the first in the low bits.
  const uint32_t quads = T::kWidth / 2;
  uint32_t quad[quads];
  MF_UNROLL
  for (uint32_t chunk = 0; chunk < 2; ++chunk) {
    const Values<T> x = unpack<T>(as_chunk(row[2 * lane + chunk]));
    MF_UNROLL
    for (uint32_t i = 0; i < T::kWidth; ++i) {
      const uint32_t q = (chunk * T::kWidth + i) / 4;
      quad[q] = (i % 4 ? quad[q] : 0) | encode<Scalar>(x.at[i], affine) << i % 4 * part.bits;
    }
  }
  MF_DEVICE uint32_t* words = (MF_DEVICE uint32_t*)pool.rows + row_offset(part.pool, place, head) +
      first * part.bits / 32 * part.pool.feature;
  MF_UNROLL
  for (uint32_t q = 0; q < quads; q += 2) {
    if (part.bits == 8) {
      words[q * part.pool.feature] = quad[q];
      words[(q + 1) * part.pool.feature] = quad[q + 1];
    } else {
      words[q / 2 * part.pool.feature] = quad[q] | quad[q + 1] << 16;
    }
  }
}

}  // namespace mlx_fused
