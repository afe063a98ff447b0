// Multiplies one piece of a token's features by the same piece of several rows, on a GPU.
//
// As in MLX's gather_qmv, the features stay in registers for all of the rows, and a group's scale
// and bias are applied to sums and not to each weight.
#pragma once

#include "kernels/common/gpu/run.h"
#include "kernels/experts/pieces.h"

namespace mlx_fused {
namespace experts {

// Zero beyond the end of the row.
struct Features {
  float at[kPiece];
};

struct Sums {
  float at[kRows];
};

// Which weights. Rows past the last are read as the last, which costs less than a branch.
struct Tile {
  uint32_t expert;
  uint32_t first_row;
  uint32_t last_row;
  uint32_t piece;
  uint32_t count;  // Of the features that the piece has.
};

struct Offsets {
  int64_t at[kRows];
};

// Where each of the rows has a column. A wide multiplication is slow, so later rows take a sum.
MF_FUNC Offsets offsets_of(const MF_CONSTANT Strides& strides, Tile tile, int64_t column) {
  Offsets offsets;
  offsets.at[0] =
      element_at(strides, tile.expert, smaller(tile.first_row, tile.last_row), 0) + column;
  MF_UNROLL
  for (uint32_t r = 1; r < kRows; ++r) {
    offsets.at[r] = offsets.at[r - 1] + (tile.first_row + r <= tile.last_row ? strides.row : 0);
  }
  return offsets;
}

template <uint32_t kBits>
struct Codes {
  uint32_t words[kBits];
};

// A threadgroup reads a weight once. On CUDA this leaves the nearest cache to the features.
MF_FUNC Chunk load_once(const MF_DEVICE uint32_t* from) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  Chunk chunk;
  asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(chunk.words[0]), "=r"(chunk.words[1]), "=r"(chunk.words[2]), "=r"(chunk.words[3])
      : "l"(from));
  return chunk;
#else
  return as_chunk(*(const MF_DEVICE uint4*)from);
#endif
}

// Only nvfp4 can have half a piece.
template <uint32_t kBits, bool kMayBeHalf>
MF_FUNC Codes<kBits> load_codes(
    const MF_DEVICE uint8_t* weight, int64_t at, int64_t stride, uint32_t count, uint32_t access) {
  const MF_DEVICE uint32_t* from = (const MF_DEVICE uint32_t*)weight + at;
  Codes<kBits> codes;
  Chunk chunk = {};
  MF_UNROLL
  for (uint32_t w = 0; w < kBits; ++w) {
    if (kBits % 4 == 0 && access == kWhole) {
      if (w % 4 == 0) {
        chunk = load_once(from + w);
      }
      codes.words[w] = chunk.words[w % 4];
    } else {
      codes.words[w] = kMayBeHalf && w * kPiece >= count * kBits ? 0 : from[w * stride];
    }
  }
  return codes;
}

// That is one instruction on CUDA, but with two constants its compiler takes two.
MF_FUNC uint32_t and_then_or(uint32_t x, uint32_t mask, uint32_t more) {
#if defined(__CUDACC__)
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(more));
  return x;
#else
  return (x & mask) | more;
#endif
}

// Converting an integer is slow on both GPUs. So a code stays where it lies in the mantissa of a
// float, whose exponent makes its lowest bit worth 1. One shift serves several codes.
template <uint32_t kBits>
MF_FUNC float affine_code(const MF_THREAD uint32_t* words, uint32_t i) {
  const uint32_t together = kBits == 2 ? 8 : kBits <= 5 ? 4 : 2;
  const uint32_t window = bits_from(words, i / together * together * kBits, together * kBits);
  const uint32_t shift = i % together * kBits;
  const uint32_t base = (127 + 23 - shift) << 23;
  const uint32_t mask = ((1u << kBits) - 1) << shift;
  return Scalar::as_float(and_then_or(window, mask, base)) - Scalar::as_float(base);
}

template <typename T, uint32_t kBits>
MF_FUNC void add_affine(
    MF_THREAD Sums& sums,
    MatrixBuffers<T> data,
    const MF_CONSTANT Matrix& m,
    Tile tile,
    const MF_THREAD Features& x,
    uint32_t access) {
  const MF_DEVICE typename T::Bits* all_scales = (const MF_DEVICE typename T::Bits*)data.scales;
  const uint32_t group = tile.piece >> m.group_shift;
  const int64_t stride = feature_stride(m.strides[kWeight].column, access);
  const Offsets words = offsets_of(m.strides[kWeight], tile, tile.piece * kBits * stride);
  const Offsets scales_at = offsets_of(m.strides[kScales], tile, group * m.strides[kScales].column);
  const Offsets biases_at = offsets_of(m.strides[kBiases], tile, group * m.strides[kBiases].column);
  Codes<kBits> codes[kRows];
  uint32_t scales[kRows];
  uint32_t biases[kRows];
  MF_UNROLL
  for (uint32_t r = 0; r < kRows; ++r) {
    codes[r] = load_codes<kBits, false>(data.weight, words.at[r], stride, kPiece, access);
    scales[r] = all_scales[scales_at.at[r]];
    biases[r] = data.biases[biases_at.at[r]];
  }
  float total = 0.0f;
  Sums products = {};
  MF_UNROLL
  for (uint32_t i = 0; i < kPiece; ++i) {
    total += x.at[i];
    MF_UNROLL
    for (uint32_t r = 0; r < kRows; ++r) {
      products.at[r] = Scalar::fma(affine_code<kBits>(codes[r].words, i), x.at[i], products.at[r]);
    }
  }
  MF_UNROLL
  for (uint32_t r = 0; r < kRows; ++r) {
    const float offset = widen(T(), biases[r], 0) * total;
    sums.at[r] += Scalar::fma(widen(T(), scales[r], 0), products.at[r], offset);
  }
}

// An fp4 or fp8 code has the layout of a float16 with fewer bits, and so gives 2^-14 or 2^-8 times
// its value. The codes in both halves of a word are moved at once.
template <uint32_t kBits>
MF_FUNC float fp_code(const MF_THREAD uint32_t* words, uint32_t i) {
  const uint32_t bit = i * kBits % 32;
  const uint32_t pair = words[i * kBits / 32] << (16 - kBits - bit % 16);
  const uint32_t magnitudes = kBits == 4 ? pair >> 3 & 0x0e000e00u : pair >> 1 & 0x3f803f80u;
  return widen(Float16(), magnitudes | (pair & 0x80008000u), bit / 16);
}

template <typename T, uint32_t kFormat>
MF_FUNC void add_fp(
    MF_THREAD Sums& sums,
    MatrixBuffers<T> data,
    const MF_CONSTANT Matrix& m,
    Tile tile,
    const MF_THREAD Features& x,
    uint32_t access) {
  enum : uint32_t { kBits = kFormat == kMxfp8 ? 8 : 4, kGroups = kFormat == kNvfp4 ? 2 : 1 };
  const int64_t stride = feature_stride(m.strides[kWeight].column, access);
  const Offsets words = offsets_of(m.strides[kWeight], tile, tile.piece * kBits * stride);
  const int64_t step = m.strides[kScales].column;
  const Offsets scales_at = offsets_of(m.strides[kScales], tile, tile.piece * kGroups * step);
  Codes<kBits> codes[kRows];
  uint32_t scales[kRows][kGroups];
  MF_UNROLL
  for (uint32_t r = 0; r < kRows; ++r) {
    codes[r] =
        load_codes<kBits, kGroups == 2>(data.weight, words.at[r], stride, tile.count, access);
    MF_UNROLL
    for (uint32_t g = 0; g < kGroups; ++g) {
      scales[r][g] = data.scales[scales_at.at[r] + (g > 0 && tile.count == kPiece ? step : 0)];
    }
  }
  MF_UNROLL
  for (uint32_t g = 0; g < kGroups; ++g) {
    Sums products = {};
    MF_UNROLL
    for (uint32_t i = g * kPiece / kGroups; i < (g + 1) * kPiece / kGroups; ++i) {
      MF_UNROLL
      for (uint32_t r = 0; r < kRows; ++r) {
        products.at[r] = Scalar::fma(fp_code<kBits>(codes[r].words, i), x.at[i], products.at[r]);
      }
    }
    MF_UNROLL
    for (uint32_t r = 0; r < kRows; ++r) {
      const float product = products.at[r] * (kBits == 4 ? 16384.0f : 256.0f);
      sums.at[r] = Scalar::fma(fp_scale(kFormat, scales[r][g]), product, sums.at[r]);
    }
  }
}

template <typename T>
MF_FUNC void add_plain(
    MF_THREAD Sums& sums,
    MatrixBuffers<T> data,
    const MF_CONSTANT Matrix& m,
    Tile tile,
    const MF_THREAD Features& x,
    uint32_t access) {
  const MF_DEVICE typename T::Bits* weight = (const MF_DEVICE typename T::Bits*)data.weight;
  const int64_t stride = feature_stride(m.strides[kWeight].column, access);
  const Offsets rows = offsets_of(m.strides[kWeight], tile, tile.piece * kPiece * stride);
  MF_UNROLL
  for (uint32_t first = 0; first < kPiece; first += T::kWidth) {
    const uint32_t count = tile.count - smaller(first, tile.count);
    MF_UNROLL
    for (uint32_t r = 0; r < kRows; ++r) {
      const int64_t at = rows.at[r] + first * stride;
      const Values<T> w = unpack<T>(load<T>(weight + at, stride, count, access));
      MF_UNROLL
      for (uint32_t i = 0; i < T::kWidth; ++i) {
        sums.at[r] = Scalar::fma(w.at[i], x.at[first + i], sums.at[r]);
      }
    }
  }
}

// A kernel that is specialised for one format keeps only that one's code, and asks nothing.
MF_FUNC bool has_format(const MF_CONSTANT Matrix& m, Options options, uint32_t format) {
  return options.formats == 1u << format || ((options.formats >> format & 1) && m.format == format);
}

template <typename T>
MF_FUNC void add_piece(
    MF_THREAD Sums& sums,
    MatrixBuffers<T> data,
    const MF_CONSTANT Matrix& m,
    Tile tile,
    const MF_THREAD Features& x,
    Options o) {
  if (has_format(m, o, kAffine4)) {
    add_affine<T, 4>(sums, data, m, tile, x, o.access);
  } else if (has_format(m, o, kAffine8)) {
    add_affine<T, 8>(sums, data, m, tile, x, o.access);
  } else if (has_format(m, o, kAffine6)) {
    add_affine<T, 6>(sums, data, m, tile, x, o.access);
  } else if (has_format(m, o, kAffine5)) {
    add_affine<T, 5>(sums, data, m, tile, x, o.access);
  } else if (has_format(m, o, kAffine3)) {
    add_affine<T, 3>(sums, data, m, tile, x, o.access);
  } else if (has_format(m, o, kAffine2)) {
    add_affine<T, 2>(sums, data, m, tile, x, o.access);
  } else if (has_format(m, o, kMxfp4)) {
    add_fp<T, kMxfp4>(sums, data, m, tile, x, o.access);
  } else if (has_format(m, o, kMxfp8)) {
    add_fp<T, kMxfp8>(sums, data, m, tile, x, o.access);
  } else if (has_format(m, o, kNvfp4)) {
    add_fp<T, kNvfp4>(sums, data, m, tile, x, o.access);
  } else if (has_format(m, o, kPlain)) {
    add_plain<T>(sums, data, m, tile, x, o.access);
  }
}

}  // namespace experts
}  // namespace mlx_fused
