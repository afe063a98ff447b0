// Reads, writes and normalises rows, a block of two vectors at a time.
#pragma once

#include <type_traits>

#include "kernels/common/args.h"
#include "kernels/common/cpu/simd.h"
#include "kernels/common/formulas.h"

namespace mlx_fused::cpu {
namespace {

// Consecutive elements, split by parity: bfloat16 then needs no shuffle, and nor do adjacent pairs.
constexpr uint32_t kBlock = 2 * kLanes;

struct Block {
  Floats even;
  Floats odd;
};

MF_FUNC Block operator*(Block a, Block b) { return {a.even * b.even, a.odd * b.odd}; }
MF_FUNC Block operator*(Block a, float b) { return {a.even * b, a.odd * b}; }

MF_FUNC Block split(Floats low, Floats high) {
  return {shuffle<every_other<0>>(low, high), shuffle<every_other<1>>(low, high)};
}

template <typename T>
MF_FUNC Block read_block(const typename T::Bits* from) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Words pairs = read<Words>(from);
    return {Floats(pairs << 16), Floats(pairs & 0xffff0000u)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return split(read_float16(from), read_float16(from + kLanes));
  } else {
    return split(read<Floats>(from), read<Floats>(from + kLanes));
  }
}

// Rounds the high 16 bits to nearest even. A carry could turn NaN into zero, so NaN is left alone.
MF_FUNC Words round_to_bfloat16(Floats x) {
  return Words(x) + ((0x7fffu + (Words(x) >> 16 & 1u)) & Words(x == x));
}

template <typename T>
MF_FUNC void write_block(typename T::Bits* to, Block x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    write(to, round_to_bfloat16(x.even) >> 16 | (round_to_bfloat16(x.odd) & 0xffff0000u));
  } else {
    const Floats low = shuffle<alternating<0>>(x.even, x.odd);
    const Floats high = shuffle<alternating<kLanes / 2>>(x.even, x.odd);
    if constexpr (std::is_same_v<T, Float16>) {
      write_float16(to, low);
      write_float16(to + kLanes, high);
    } else {
      write(to, low);
      write(to + kLanes, high);
    }
  }
}

template <typename Bits>
MF_FUNC void copy(Bits* to, int64_t to_stride, const Bits* from, int64_t stride, uint32_t count) {
  if (to_stride == 1 && stride == 1) {
    std::memcpy(to, from, count * sizeof(Bits));
    return;
  }
  for (uint32_t i = 0; i < count; ++i) {
    to[i * to_stride] = from[i * stride];
  }
}

// Stands for a count of kBlock contiguous elements.
struct Whole {};

// Tails and odd strides go through a zero-padded buffer, and so through the same arithmetic.
template <typename T>
struct Row {
  using Bits = typename T::Bits;
  Bits* data;
  int64_t stride;

  Row(const Bits* first, int64_t step) : data(const_cast<Bits*>(first)), stride(step) {}

  MF_FUNC Row from(uint32_t at) const { return {data + at * stride, stride}; }
  MF_FUNC Block load(uint32_t at, Whole) const { return read_block<T>(data + at); }
  MF_FUNC void store(uint32_t at, Whole, Block x) const { write_block<T>(data + at, x); }

  Block load(uint32_t at, uint32_t count) const {
    Bits buffer[kBlock] = {};
    copy(buffer, 1, from(at).data, stride, smaller(count, kBlock));
    return read_block<T>(buffer);
  }

  void store(uint32_t at, uint32_t count, Block x) const {
    Bits buffer[kBlock];
    write_block<T>(buffer, x);
    copy(from(at).data, stride, buffer, 1, smaller(count, kBlock));
  }
};

// Calls body(at, count) for each block of `size` elements.
template <typename Body>
MF_FUNC void for_blocks(uint32_t size, bool contiguous, Body body) {
  uint32_t at = 0;
  for (const uint32_t end = contiguous ? size - size % kBlock : 0; at < end; at += kBlock) {
    body(at, Whole());
  }
  for (; at < size; at += kBlock) {
    body(at, smaller(kBlock, size - at));
  }
}

// Uninitialised memory for one task, with room for a whole last block.
template <typename Element>
class Scratch {
 public:
  explicit Scratch(uint32_t size) : data_(new Element[size_t(size) + kBlock]) {}
  ~Scratch() { delete[] data_; }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  Element* data() const { return data_; }
  Element& operator[](uint32_t i) const { return data_[i]; }

 private:
  Element* data_;
};

// Writes `size` weights, from `at` elements into their array, as contiguous float32.
template <typename T>
void widen_weights(
    uint32_t* to, const typename T::Bits* data, const Weights& weights, int64_t at, uint32_t size) {
  if (weights.type == kFloat32Weights) {
    copy(to, 1, reinterpret_cast<const uint32_t*>(data) + at, weights.stride, size);
  } else if (weights.type == kNativeWeights) {
    const Row<T> row(data + at, weights.stride);
    for_blocks(size, row.stride == 1, [&](uint32_t i, auto count) {
      write_block<Float32>(to + i, row.load(i, count));
    });
  }
}

// Rounds `size` floats into a contiguous row.
template <typename T>
void narrow_row(typename T::Bits* to, const float* from, uint32_t size) {
  const Row<Float32> wide(reinterpret_cast<const uint32_t*>(from), 1);
  for_blocks(size, true, [&](uint32_t at, auto count) {
    Row<T>(to, 1).store(at, count, wide.load(at, count));
  });
}

template <typename T>
float inverse_rms_of(Row<T> row, uint32_t size, float eps) {
  Block sum = {};
  for_blocks(size, row.stride == 1, [&](uint32_t at, auto count) {
    const Block x = row.load(at, count);
    sum = {Vector::fma(x.even, x.even, sum.even), Vector::fma(x.odd, x.odd, sum.odd)};
  });
  return inverse_rms(sum_of(sum.even + sum.odd), size, eps);
}

// A row that is read as its RMSNorm. `weights` comes from widen_weights.
template <typename T>
struct NormedRow {
  static NormedRow of(Row<T> row, uint32_t size, const uint32_t* weights, float eps) {
    return {row, weights, inverse_rms_of(row, size, eps), row.stride};
  }

  MF_FUNC NormedRow from(uint32_t at) const { return {row.from(at), weights + at, factor, stride}; }

  template <typename Count>
  MF_FUNC Block load(uint32_t at, Count count) const {
    return row.load(at, count) * factor * Row<Float32>(weights, 1).load(at, count);
  }

  Row<T> row;
  const uint32_t* weights;
  float factor;
  int64_t stride;
};

template <typename T>
MF_FUNC void copy_row(Row<T> to, Row<T> from, uint32_t size) {
  if (size > 0 && to.data != from.data) {
    copy(to.data, to.stride, from.data, from.stride, size);
  }
}

template <typename T>
MF_FUNC void copy_row(Row<T> to, NormedRow<T> from, uint32_t size) {
  for_blocks(size, to.stride == 1 && from.stride == 1, [=](uint32_t at, auto count) {
    to.store(at, count, from.load(at, count));
  });
}

}  // namespace
}  // namespace mlx_fused::cpu
