// Multiplies a token's features by rows of a matrix, on the CPU.
#pragma once

#include "kernels/common/cpu/rows.h"
#include "kernels/experts/pieces.h"

namespace mlx_fused::experts {
namespace {

using namespace cpu;

constexpr uint32_t kVectors = kPiece / kLanes;

// Vector number kVector of a piece's codes. Lanes whose codes lie close together share one word,
// and each shifts it by its own amount.
template <uint32_t kBits, uint32_t kVector, uint32_t... kLane>
MF_FUNC Words codes_of(const uint32_t* words, std::integer_sequence<uint32_t, kLane...>) {
  constexpr uint32_t kTogether = kBits <= 4 ? 8 : 4, kFirst = kVector * kLanes;
  const Words windows = {
      bits_from(words, (kFirst + kLane) / kTogether * kTogether * kBits, kTogether * kBits)...};
  return windows >> Words{(kFirst + kLane) % kTogether * kBits...} & ((1u << kBits) - 1);
}

// Which rows, and the features that they are multiplied by. Those are followed by zeros up to a
// whole piece.
struct Product {
  uint32_t expert;
  uint32_t first_row;
  uint32_t rows;
  uint32_t size;
  const float* x;
};

// One row's scales and biases.
template <typename T, uint32_t kFormat>
struct Groups {
  static constexpr bool kIsAffine = kFormat != kMxfp4 && kFormat != kMxfp8 && kFormat != kNvfp4;
  static constexpr uint32_t kBits = kIsAffine ? kFormat : kFormat == kMxfp8 ? 8 : 4;

  // The weights of one vector of a piece.
  template <uint32_t kVector>
  MF_FUNC Floats weights(const uint32_t* words, uint32_t piece) const {
    const Words codes =
        codes_of<kBits, kVector>(words, std::make_integer_sequence<uint32_t, kLanes>());
    if constexpr (kIsAffine) {
      const uint32_t group = piece >> m.group_shift;
      const auto* all = reinterpret_cast<const typename T::Bits*>(data.scales);
      const float scale = to_float(T(), all[scales + group * m.strides[kScales].column]);
      const float bias = to_float(T(), data.biases[biases + group * m.strides[kBiases].column]);
      return multiply_add(Vector::from_signed(codes), Vector::splat(scale), Vector::splat(bias));
    } else {
      const uint32_t group =
          kFormat == kNvfp4 ? smaller(2 * piece + kVector * kLanes / 16, size / 16 - 1) : piece;
      const Floats values =
          kBits == 4 ? minifloat<Vector, 2, 1>(codes) : minifloat<Vector, 4, 3>(codes);
      return values * fp_scale(kFormat, data.scales[scales + group * m.strides[kScales].column]);
    }
  }

  const MatrixBuffers<T>& data;
  const Matrix& m;
  uint32_t size;
  int64_t scales;
  int64_t biases;
};

template <typename T, uint32_t kFormat, uint32_t... kVector>
void add_quantized(
    float* sums,
    const MatrixBuffers<T>& data,
    const Matrix& m,
    Product p,
    std::integer_sequence<uint32_t, kVector...>) {
  constexpr uint32_t kBits = Groups<T, kFormat>::kBits;
  const int64_t stride = m.strides[kWeight].column;
  const uint32_t whole = stride == 1 ? p.size / kPiece : 0;
  for (uint32_t r = 0; r < p.rows; ++r) {
    const auto start = [&](Part part) {
      return element_at(m.strides[part], p.expert, p.first_row + r, 0);
    };
    const Groups<T, kFormat> groups = {data, m, p.size, start(kScales), start(kBiases)};
    const uint32_t* row = reinterpret_cast<const uint32_t*>(data.weight) + start(kWeight);
    Floats totals[kVectors] = {};
    const auto add = [&](const uint32_t* words, uint32_t piece) __attribute__((always_inline)) {
      ((totals[kVector] = multiply_add(
            groups.template weights<kVector>(words, piece),
            read<Floats>(p.x + piece * kPiece + kVector * kLanes), totals[kVector])),
       ...);
    };
    uint32_t piece = 0;
    for (; piece < whole; ++piece) {
      add(row + piece * kBits, piece);
    }
    for (; piece * kPiece < p.size; ++piece) {
      uint32_t words[kBits] = {};
      const uint32_t count = smaller(kPiece, p.size - piece * kPiece) * kBits / kPiece;
      copy(words, 1, row + piece * kBits * stride, stride, smaller(count, kBits));
      add(words, piece);
    }
    sums[r] += sum_of((totals[kVector] + ...));
  }
}

template <typename T>
void add_plain(float* sums, const MatrixBuffers<T>& data, const Matrix& m, Product p) {
  const auto* weight = reinterpret_cast<const typename T::Bits*>(data.weight);
  const Strides& strides = m.strides[kWeight];
  const Row<Float32> x(reinterpret_cast<const uint32_t*>(p.x), 1);
  for (uint32_t r = 0; r < p.rows; ++r) {
    const Row<T> row(weight + element_at(strides, p.expert, p.first_row + r, 0), strides.column);
    Block total = {};
    for_blocks(p.size, row.stride == 1, [&](uint32_t at, auto count) {
      const Block w = row.load(at, count), own = x.load(at, Whole());
      total = {multiply_add(w.even, own.even, total.even), multiply_add(w.odd, own.odd, total.odd)};
    });
    sums[r] += sum_of(total.even + total.odd);
  }
}

// Adds each row's product, and `share` times its bias, to its sum.
template <typename T>
void add_rows(float* sums, const MatrixBuffers<T>& data, const Matrix& m, Product p, float share) {
  const auto add_any_of = [&]<uint32_t... kFormat>(std::integer_sequence<uint32_t, kFormat...>) {
    constexpr auto kAll = std::make_integer_sequence<uint32_t, kVectors>();
    ((m.format == kFormat + 1 ? add_quantized<T, kFormat + 1>(sums, data, m, p, kAll) : void()),
     ...);
  };
  if (m.format == kPlain) {
    add_plain(sums, data, m, p);
  } else {
    add_any_of(std::make_integer_sequence<uint32_t, kAbsent - 1>());
  }
  for (uint32_t r = 0; m.has_bias && r < p.rows; ++r) {
    sums[r] += share * bias_of(data, m, p.expert, p.first_row + r);
  }
}

}  // namespace
}  // namespace mlx_fused::experts
