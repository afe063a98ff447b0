// The vector arithmetic of attention on the CPU.
#pragma once

#include "kernels/common/cpu/rows.h"

namespace mlx_fused::cpu {
namespace {

// 2^x for x <= 0. It is zero below -126, and NaN for NaN.
MF_FUNC Floats power_of_two(Floats x) {
  const Floats shifted = x + rounding_offset<Vector>();
  const Floats r = (x - (shifted - rounding_offset<Vector>())) * 0.693147182f;
  Floats series = Vector::splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, r, Vector::splat(term));
  }
  return x < -126.0f ? Floats{} : series * Floats((Words(shifted) + 127u) << 23);
}

// Near zero the exponential form would cancel, so a series takes its place.
MF_FUNC Floats tanh(Floats x) {
  const Words sign = Words(x) & 0x80000000u;
  const Floats magnitude = Floats(Words(x) ^ sign);
  const Floats e = power_of_two(magnitude * -2.88539008f);
  const Floats square = x * x;
  Floats series = Vector::splat(-1382.0f / 155925);
  for (float term : {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
    series = multiply_add(series, square, Vector::splat(term));
  }
  return magnitude < 0.35f ? x * series : Floats(Words((1.0f - e) / (1.0f + e)) ^ sign);
}

// Calls body(first, count) for groups of at most four of `size` columns, with the count as a type.
// The sums of four columns fit in the registers of every instruction set.
template <typename Body>
MF_FUNC void for_column_groups(uint32_t size, Body body) {
  uint32_t first = 0;
  for (; first + 4 <= size; first += 4) {
    body(first, std::integral_constant<uint32_t, 4>());
  }
  for (; first + 2 <= size; first += 2) {
    body(first, std::integral_constant<uint32_t, 2>());
  }
  if (first < size) {
    body(first, std::integral_constant<uint32_t, 1>());
  }
}

// The products of kCount queries with two keys. All are rows of `blocks` blocks, one after another.
// A query's two products go to `to`, and the next query's `pitch` floats later.
template <uint32_t kCount>
MF_FUNC void dot_with_two(
    float* to, uint32_t pitch, const Block* queries, const Block* keys, uint32_t blocks) {
  Floats sums[kCount][2] = {};
  for (uint32_t i = 0; i < blocks; ++i) {
    for (uint32_t c = 0; c < kCount; ++c) {
      const Block& query = queries[c * blocks + i];
      for (uint32_t k = 0; k < 2; ++k) {
        const Block& key = keys[k * blocks + i];
        sums[c][k] = multiply_add(query.even, key.even, sums[c][k]);
        sums[c][k] = multiply_add(query.odd, key.odd, sums[c][k]);
      }
    }
  }
  for (uint32_t c = 0; c < kCount; ++c) {
    to[c * pitch] = sum_of(sums[c][0]);
    to[c * pitch + 1] = sum_of(sums[c][1]);
  }
}

// Adds kKeys weighted values to each of kCount rows of sums. The weights lie as above. Starting
// from zero rounds a long sum once for kKeys terms.
template <uint32_t kCount, uint32_t kKeys>
MF_FUNC void add_weighted(
    Block* sums, const float* weights, uint32_t pitch, const Block* values, uint32_t blocks) {
  for (uint32_t i = 0; i < blocks; ++i) {
    Block own[kCount] = {};
    for (uint32_t k = 0; k < kKeys; ++k) {
      const Block& value = values[k * blocks + i];
      for (uint32_t c = 0; c < kCount; ++c) {
        const Floats weight = Vector::splat(weights[c * pitch + k]);
        own[c].even = multiply_add(weight, value.even, own[c].even);
        own[c].odd = multiply_add(weight, value.odd, own[c].odd);
      }
    }
    for (uint32_t c = 0; c < kCount; ++c) {
      sums[c * blocks + i].even += own[c].even;
      sums[c * blocks + i].odd += own[c].odd;
    }
  }
}

}  // namespace
}  // namespace mlx_fused::cpu
