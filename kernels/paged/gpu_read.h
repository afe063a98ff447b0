// Reads runs of a pool's rows on a GPU, in any format.
//
// One thread works out where a row lies and notes that in threadgroup memory. The lanes that read
// the row then need no division and no 64-bit product.
#pragma once

#include "kernels/common/gpu/run.h"
#include "kernels/paged/address.h"

namespace mlx_fused {

// No row begins this far from its pool, so this high word marks one that is not to be read.
enum : uint32_t { kNoRowMark = 0x80000000u };

// One head of a pool, as a threadgroup reads it. `notes` has the offsets of kRows rows. If the pool
// is quantized, those of their scales and of their biases follow.
template <typename T, uint32_t kRows>
struct RowReader {
  PoolInputs<T> pool;
  MF_SHARED int64_t* notes;
  uint32_t format;  // A RowFormat.
  uint32_t size;
  uint32_t head;
};

MF_FUNC bool is_row(int64_t offset) { return uint32_t(uint64_t(offset) >> 32) != kNoRowMark; }

template <typename T, uint32_t kRows>
MF_FUNC void note_row(
    RowReader<T, kRows> reader, const MF_CONSTANT PoolArgs& a, uint32_t row, Place place) {
  const int64_t no_row = int64_t(uint64_t(kNoRowMark) << 32);
  reader.notes[row] = place.block == kNowhere ? no_row : row_offset(a.rows, place, reader.head);
  if (reader.format >= kRowsOf4Bits && place.block != kNowhere) {
    reader.notes[kRows + row] = row_offset(a.scales, place, reader.head);
    reader.notes[2 * kRows + row] = row_offset(a.biases, place, reader.head);
  }
}

template <typename T, uint32_t kRows>
MF_FUNC void prefetch_row(RowReader<T, kRows> reader, const MF_CONSTANT PoolArgs& a, Place place) {
  const uint32_t line = 128;
  if (place.block == kNowhere || a.rows.feature != 1) {
    return;
  }
  const bool quantized = reader.format >= kRowsOf4Bits;
  const uint32_t element = quantized ? 4 : sizeof(typename T::Bits);
  const uint32_t bytes = quantized ? reader.size * reader.format / 8 : reader.size * element;
  const MF_DEVICE uint8_t* row =
      (const MF_DEVICE uint8_t*)reader.pool.rows + row_offset(a.rows, place, reader.head) * element;
  MF_NO_UNROLL
  for (uint32_t at = 0; at < bytes; at += line) {
    prefetch(row + at);
  }
  if (quantized) {
    prefetch(reader.pool.scales + row_offset(a.scales, place, reader.head));
    prefetch(reader.pool.biases + row_offset(a.biases, place, reader.head));
  }
}

// A quantized run as it is stored: its codes, and its group's scale and bias.
struct Codes {
  uint32_t words[2];
  uint32_t scale;
  uint32_t bias;
};

template <typename T, uint32_t kLength, uint32_t kBits, uint32_t kRows>
MF_FUNC Codes read_codes(
    RowReader<T, kRows> reader, const MF_CONSTANT PoolArgs& a, uint32_t row, uint32_t feature) {
  Codes codes = {};
  if (is_row(reader.notes[row]) && feature < reader.size) {
    const MF_DEVICE uint32_t* words = (const MF_DEVICE uint32_t*)reader.pool.rows +
        feature * kBits / 32 * a.rows.feature + reader.notes[row];
    codes.words[0] = words[0];
    codes.words[1] = kLength * kBits > 32 ? words[a.rows.feature] : 0;
    const uint32_t group = feature >> a.log2_group_size;
    codes.scale = (reader.pool.scales + group * a.scales.feature)[reader.notes[kRows + row]];
    codes.bias = (reader.pool.biases + group * a.biases.feature)[reader.notes[2 * kRows + row]];
  }
  return codes;
}

// Converting an integer is slow. So a code is put at the top of the mantissa of 1, which gives
// 1 + code / 2^bits, and the scale and the bias are changed to suit that.
template <typename T, uint32_t kLength, uint32_t kBits>
MF_FUNC Run<T, kLength> decode(Codes codes, uint32_t feature) {
  const float scale = widen(T(), codes.scale, 0) * float(1 << kBits);
  const float bias = widen(T(), codes.bias, 0) - scale;
  const uint32_t top = 23 - kBits;
  codes.words[0] >>= kLength * kBits < 32 ? feature * kBits % 32 : 0;
  float values[kLength];
  MF_UNROLL
  for (uint32_t i = 0; i < kLength; ++i) {
    const uint32_t word = codes.words[i * kBits / 32];
    const uint32_t at = i * kBits % 32;
    const uint32_t moved = word << (top - smaller(at, top)) >> (at - smaller(at, top));
    const uint32_t bits = (moved & ((1u << kBits) - 1) << top) | 0x3f800000u;
    values[i] = Scalar::fma(Scalar::as_float(bits), scale, bias);
  }
  return run_of<T, kLength>(values);
}

template <
    typename T,
    uint32_t kLength,
    uint32_t kCount,
    uint32_t kRuns,
    uint32_t kBits,
    uint32_t kRows>
MF_FUNC void read_quantized(
    MF_THREAD Run<T, kLength>* runs,
    RowReader<T, kRows> reader,
    const MF_CONSTANT PoolArgs& a,
    uint32_t row,
    uint32_t feature) {
  Codes codes[kCount * kRuns];
  MF_UNROLL
  for (uint32_t i = 0; i < kCount * kRuns; ++i) {
    codes[i] = read_codes<T, kLength, kBits>(reader, a, row + i / kRuns, feature + i % kRuns * 32);
  }
  MF_UNROLL
  for (uint32_t i = 0; i < kCount * kRuns; ++i) {
    runs[i] = decode<T, kLength, kBits>(codes[i], feature);
  }
}

// Reads kRuns runs of each of kCount rows from `row` on, with all loads in flight at once. A row's
// runs begin at `feature`, a multiple of kLength, and 32 features apart. What lies outside a row,
// or in a row that is not to be read, is zero.
template <typename T, uint32_t kLength, uint32_t kCount, uint32_t kRuns, uint32_t kRows>
MF_FUNC void read_rows(
    MF_THREAD Run<T, kLength>* runs,
    RowReader<T, kRows> reader,
    const MF_CONSTANT PoolArgs& a,
    uint32_t row,
    uint32_t feature) {
  if (reader.format == kWholeRows) {
    MF_UNROLL
    for (uint32_t i = 0; i < kCount * kRuns; ++i) {
      const int64_t offset = reader.notes[row + i / kRuns];
      const Run<T, kLength> zeros = {};
      runs[i] = zeros;
      if (is_row(offset) && feature + i % kRuns * 32 < reader.size) {
        runs[i] = read_whole<T, kLength>(reader.pool.rows + feature + offset + i % kRuns * 32);
      }
    }
  } else if (reader.format == kRowsOf4Bits) {
    read_quantized<T, kLength, kCount, kRuns, 4>(runs, reader, a, row, feature);
  } else if (reader.format == kRowsOf8Bits) {
    read_quantized<T, kLength, kCount, kRuns, 8>(runs, reader, a, row, feature);
  } else {
    MF_UNROLL
    for (uint32_t i = 0; i < kCount * kRuns; ++i) {
      const int64_t offset = reader.notes[row + i / kRuns];
      const uint32_t first = feature + i % kRuns * 32;
      runs[i] = read_elements<T, kLength>(
          reader.pool.rows + (is_row(offset) ? offset : 0) + first * a.rows.feature, a.rows.feature,
          is_row(offset) ? reader.size - smaller(first, reader.size) : 0);
    }
  }
}

}  // namespace mlx_fused
