// Writes a row to a quantized pool on the CPU.
#pragma once

#include "kernels/common/cpu/rows.h"
#include "kernels/paged/address.h"
#include "kernels/paged/affine.h"
#include "kernels/paged/cpu_hadamard.h"

namespace mlx_fused::cpu {
namespace {

// Encodes one group, which is a whole number of blocks, into contiguous `codes`.
template <typename T>
Affine quantize_group(uint8_t* codes, Row<T> group, uint32_t size, uint32_t bits) {
  Floats lowest = Vector::splat(INFINITY);
  Floats highest = -lowest;
  for_blocks(size, group.stride == 1, [&](uint32_t at, auto count) {
    const Block x = group.load(at, count);
    lowest = Vector::min(x.even, Vector::min(x.odd, lowest));
    highest = Vector::max(x.even, Vector::max(x.odd, highest));
  });
  const Affine affine = fit_affine(
      reduce(lowest, [](Floats a, Floats b) { return Vector::min(a, b); }),
      reduce(highest, [](Floats a, Floats b) { return Vector::max(a, b); }), bits);
  for_blocks(size, group.stride == 1, [&](uint32_t at, auto count) {
    const Block x = group.load(at, count);
    const Words pairs = encode<Vector>(x.even, affine) | encode<Vector>(x.odd, affine) << bits;
    const Shorts shorts = __builtin_convertvector(pairs, Shorts);
    if (bits == 8) {
      write(codes + at, shorts);
    } else {
      write(codes + at / 2, __builtin_convertvector(shorts, Bytes));
    }
  });
  return affine;
}

constexpr uint32_t kLargestGroup = 128;

// The same for the group's Hadamard transform, which is not rounded in between.
template <typename T>
Affine quantize_transformed(uint8_t* codes, Row<T> group, const PoolArgs& a) {
  const uint32_t size = 1u << a.log2_group_size;
  Block blocks[kLargestGroup / kBlock];
  for_blocks(size, group.stride == 1, [&](uint32_t at, auto count) {
    blocks[at / kBlock] = group.load(at, count);
  });
  hadamard_groups(blocks, size, a.log2_group_size);
  uint32_t transformed[kLargestGroup];
  for (uint32_t at = 0; at < size; at += kBlock) {
    write_block<Float32>(transformed + at, blocks[at / kBlock]);
  }
  return quantize_group(codes, Row<Float32>(transformed, 1), size, a.bits);
}

template <typename T>
void quantize_head(
    PoolBuffers<T> pool, const PoolArgs& a, Place place, uint32_t head, Row<T> row, uint32_t size) {
  const uint32_t group_size = 1u << a.log2_group_size;
  const uint32_t words_per_group = group_size * a.bits / 32;
  uint32_t* words = reinterpret_cast<uint32_t*>(pool.rows) + row_offset(a.rows, place, head);
  const Row<T> scales(pool.scales + row_offset(a.scales, place, head), a.scales.feature);
  const Row<T> biases(pool.biases + row_offset(a.biases, place, head), a.biases.feature);
  for (uint32_t group = 0; group * group_size < size; ++group) {
    uint32_t codes[kLargestGroup / 4];
    auto* bytes = reinterpret_cast<uint8_t*>(codes);
    const Row<T> own = row.from(group * group_size);
    const Affine affine = a.has_hadamard ? quantize_transformed(bytes, own, a)
                                         : quantize_group(bytes, own, group_size, a.bits);
    const int64_t stride = a.rows.feature;
    copy(words + group * words_per_group * stride, stride, codes, 1, words_per_group);
    typename T::Bits rounded[kBlock];
    write_block<T>(rounded, {Vector::splat(affine.scale), Vector::splat(affine.bias)});
    *scales.from(group).data = rounded[0];
    *biases.from(group).data = rounded[1];
  }
}

}  // namespace
}  // namespace mlx_fused::cpu
