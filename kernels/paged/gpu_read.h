// Reads a pool's rows on a GPU, in any format, as left operands of products.
//
// One thread works out where a row lies and stores that offset in threadgroup memory, so the lanes
// that read it need no 64-bit product. Reading has two stages. Fetching only starts the loads, and
// the caller does other work before it asks for the runs.
#pragma once

#include "kernels/common/gpu/fragment.h"
#include "kernels/paged/address.h"

namespace mlx_fused {

// No row begins this far from its pool, so this high word marks one that is not to be read.
enum : uint32_t { kNoRowMark = 0x80000000u };

// One head of a pool, as a threadgroup reads it. `offsets` has the places in bytes of kOffsetRows
// rows. If the pool is quantized, those of their scales and of their biases follow. Then only the
// scales are ever marked, since any codes stand for zero without their scale and bias.
template <typename T>
struct RowReader {
  PoolInputs<T> pool;
  MF_SHARED int64_t* offsets;
  uint32_t bits;
  bool whole;
  bool streams;  // Its rows are unlikely to be in a cache.
  uint32_t size;
  uint32_t head;
};

MF_FUNC bool is_row(int64_t offset) { return uint32_t(uint64_t(offset) >> 32) != kNoRowMark; }

template <typename T>
MF_FUNC bool has_row(RowReader<T> r, uint32_t row) {
  return is_row(r.offsets[(r.bits ? uint32_t(kOffsetRows) : 0) + row]);
}

template <typename Element, typename Base>
MF_FUNC const MF_DEVICE Element* bytes_after(const MF_DEVICE Base* base, int64_t bytes) {
  return (const MF_DEVICE Element*)((const MF_DEVICE uint8_t*)base + bytes);
}

template <typename T>
MF_FUNC void store_row_offset(
    RowReader<T> r, const MF_CONSTANT PoolArgs& a, uint32_t row, Place place) {
  const int64_t size = sizeof(typename T::Bits);
  const int64_t no_row = int64_t(uint64_t(kNoRowMark) << 32);
  r.offsets[row] = r.bits ? 0 : no_row;
  if (r.bits) {
    r.offsets[kOffsetRows + row] = no_row;
  }
  if (place.block != kNowhere) {
    r.offsets[row] = row_offset(a.rows, place, r.head) * (r.bits ? 4 : size);
    if (r.bits) {
      r.offsets[kOffsetRows + row] = row_offset(a.scales, place, r.head) * size;
      r.offsets[2 * kOffsetRows + row] = row_offset(a.biases, place, r.head) * size;
    }
  }
}

// Fetches kLength elements of a row from `feature` on, or as many words of its codes. An element
// outside the row, or in a row that is not to be read, is zero. Codes are always loaded, if need be
// from the pool's first row or the row's first word, so a quantized pool must not be empty.
template <typename Element, uint32_t kLength, typename T>
MF_FUNC void fetch_run(
    MF_THREAD uint32_t* to,
    RowReader<T> r,
    const MF_CONSTANT PoolArgs& a,
    uint32_t row,
    uint32_t feature) {
  typedef typename Element::Bits Bits;
  const int64_t offset = r.offsets[row];
  const uint32_t first = !r.bits ? feature : feature < r.size ? feature * r.bits / 32 : 0;
  const bool reads = r.bits || (is_row(offset) && feature < r.size);
  Run<Element, kLength> run = {};
  if (r.whole) {
    if (reads) {
      const MF_DEVICE Bits* from =
          bytes_after<Bits>((const MF_DEVICE Bits*)r.pool.rows + first, offset);
      run = r.streams ? stream_whole<Element, kLength>(from) : read_whole<Element, kLength>(from);
    }
  } else if (reads) {
    run = read_elements<Element, kLength>(
        bytes_after<Bits>(r.pool.rows, offset) + first * a.rows.feature, a.rows.feature,
        r.bits ? kLength : r.size - feature);
  }
  MF_UNROLL
  for (uint32_t w = 0; w < Run<Element, kLength>::kWords; ++w) {
    to[w] = run.words[w];
  }
}

// The scale and the bias of a group: their bits, or the floats that decode its codes.
template <typename Number>
struct Grouping {
  Number scale;
  Number bias;
};

template <typename T>
MF_FUNC Grouping<uint32_t> fetch_grouping(
    RowReader<T> r, const MF_CONSTANT PoolArgs& a, uint32_t row, uint32_t feature) {
  typedef typename T::Bits Bits;
  const uint32_t group = feature >> a.log2_group_size;
  const MF_DEVICE Bits* scales = r.pool.scales + group * a.scales.feature;
  const MF_DEVICE Bits* biases = r.pool.biases + group * a.biases.feature;
  Grouping<uint32_t> bits = {0, 0};
  if (has_row(r, row) && feature < r.size) {
    bits.scale = *bytes_after<Bits>(scales, r.offsets[kOffsetRows + row]);
    bits.bias = *bytes_after<Bits>(biases, r.offsets[2 * kOffsetRows + row]);
  }
  return bits;
}

// For the 16-bit types, the bias also takes away the offset of offset_byte. For float32 that would
// cancel too many bits.
template <typename T>
MF_FUNC Grouping<float> widen_grouping(Grouping<uint32_t> bits) {
  const float scale = widen(T(), bits.scale, 0);
  const float bias = widen(T(), bits.bias, 0);
  const Grouping<float> grouping = {
      scale, T::kWidth == 8 ? Scalar::fma(scale, -float(kByteOffset), bias) : bias};
  return grouping;
}

// Element `i` of some words of codes.
template <typename T, uint32_t kBits>
MF_FUNC float decode(const MF_THREAD uint32_t* codes, uint32_t i, Grouping<float> grouping) {
  const uint32_t bytes = kBits == 8 ? codes[i / 4] : codes[i / 8] >> i % 2 * 4 & 0x0f0f0f0fu;
  const float code = offset_byte(bytes, i * kBits / 8 % 4);
  return Scalar::fma(
      T::kWidth == 8 ? code : code - float(kByteOffset), grouping.scale, grouping.bias);
}

// ---- Rows as the rows of a product, whose sum is over features.

// A lane's share of 32 * kRuns features of one row.
template <typename T>
struct AlongRow {
  enum : uint32_t { kRuns = T::kWidth / 2, kFeatures = 32 * kRuns };
  uint32_t words[16];
  Grouping<uint32_t> grouping;
};

// Which run of eight features a lane has as its run `r`. In a plain row the lanes take turns, so
// that their loads are contiguous. In a quantized one a lane's runs follow one another, so that
// they have one scale.
template <typename T>
MF_FUNC uint32_t run_along(bool quantized, uint32_t part, uint32_t r) {
  return quantized ? AlongRow<T>::kRuns * part + r : 4 * r + part;
}

template <typename T>
MF_FUNC void fetch_along(
    MF_THREAD AlongRow<T>& to,
    RowReader<T> r,
    const MF_CONSTANT PoolArgs& a,
    uint32_t row,
    uint32_t first,
    LaneCoord coord) {
  const uint32_t runs = AlongRow<T>::kRuns;
  const uint32_t feature = first + 8 * run_along<T>(r.bits != 0, coord.part, 0);
  if (r.bits == 0) {
    MF_UNROLL
    for (uint32_t i = 0; i < runs; ++i) {
      fetch_run<T, 8>(to.words + 16 / runs * i, r, a, row, feature + 32 * i);
    }
    return;
  }
  to.grouping = fetch_grouping(r, a, row, feature);
  if (r.bits == 4) {
    fetch_run<Float32, runs>(to.words, r, a, row, feature);
  } else {
    fetch_run<Float32, 2 * runs>(to.words, r, a, row, feature);
  }
}

template <typename T, uint32_t kBits>
MF_FUNC Left<T> decode_along(const MF_THREAD AlongRow<T>& from, uint32_t r) {
  float values[8];
  MF_UNROLL
  for (uint32_t i = 0; i < 8; ++i) {
    values[i] = decode<T, kBits>(from.words, 8 * r + i, widen_grouping<T>(from.grouping));
  }
  return left_of<T>(values);
}

template <typename T>
MF_FUNC Left<T> run_from(const MF_THREAD AlongRow<T>& from, uint32_t bits, uint32_t r) {
  if (bits == 4) {
    return decode_along<T, 4>(from, r);
  }
  if (bits == 8) {
    return decode_along<T, 8>(from, r);
  }
  Run<T, 8> run;
  MF_UNROLL
  for (uint32_t w = 0; w < Run<T, 8>::kWords; ++w) {
    run.words[w] = from.words[r * Run<T, 8>::kWords + w];
  }
  return left_of<T>(run);
}

// ---- Features as the rows of a product, whose sum is over the pool's rows.

// A lane's kLength features of eight rows. Four lanes of a column have features of one group, so
// each of them fetches the scales of only two rows.
template <typename T, uint32_t kLength>
struct AcrossRows {
  Run<T, kLength> runs[8];  // Or codes, which take fewer words.
  Grouping<uint32_t> groupings[2];
};

// The lanes of a part take 16 rows, in two halves. A row's offset is where the four parts read it
// from different banks.
MF_FUNC uint32_t offset_index_across(uint32_t row) {
  return row % 16 / 2 * 8 + row / 16 * 2 + row % 2;
}

template <typename T, uint32_t kLength>
MF_FUNC void fetch_across(
    MF_THREAD AcrossRows<T, kLength>& to,
    RowReader<T> r,
    const MF_CONSTANT PoolArgs& a,
    uint32_t which_half,
    uint32_t feature,
    LaneCoord coord) {
  r.offsets += offset_index_across(16 * coord.part + 8 * which_half);
  if (r.bits == 0) {
    MF_UNROLL
    for (uint32_t k = 0; k < 8; ++k) {
      fetch_run<T, kLength>(to.runs[k].words, r, a, offset_index_across(k), feature);
    }
    return;
  }
  MF_UNROLL
  for (uint32_t k = 0; k < 2; ++k) {
    to.groupings[k] = fetch_grouping(r, a, offset_index_across(coord.row % 4 * 2) + k, feature);
  }
  MF_UNROLL
  for (uint32_t k = 0; k < 8; ++k) {
    if (kLength == 8 && r.bits == 8) {
      fetch_run<Float32, (kLength + 3) / 4>(
          to.runs[k].words, r, a, offset_index_across(k), feature);
    } else {
      fetch_run<Float32, 1>(to.runs[k].words, r, a, offset_index_across(k), feature);
    }
  }
}

// Two lanes that share a word of 4-bit codes take every other byte, which decodes in fewer steps.
// So the first has features 0, 1, 4 and 5 of their eight, until the sums are put in order.
MF_FUNC bool alternates_bytes(uint32_t length, uint32_t bits) { return length == 4 && bits == 4; }

// For features `i` and `i` + 2 of a run, where `i` is 0 or 1. Every lane has to call it.
MF_FUNC void put_in_order(MF_THREAD float& early, MF_THREAD float& late, LaneCoord coord) {
  const bool is_second = coord.row % 2 != 0;
  const float received = from_lane_xor(is_second ? early : late, kRowBit0);
  early = is_second ? received : early;
  late = is_second ? late : received;
}

template <typename T, uint32_t kLength, uint32_t kBits>
MF_FUNC void decode_across(
    MF_THREAD Left<T>* to, AcrossRows<T, kLength> from, uint32_t feature, LaneCoord coord) {
  float scales[2][4], biases[2][4];
  MF_UNROLL
  for (uint32_t k = 0; k < 2; ++k) {
    const Grouping<float> own = widen_grouping<T>(from.groupings[k]);
    from_four_rows(scales[k], own.scale, coord);
    from_four_rows(biases[k], own.bias, coord);
  }
  float values[kLength][8];
  MF_UNROLL
  for (uint32_t k = 0; k < 8; ++k) {
    const Grouping<float> grouping = {scales[k % 2][k / 2], biases[k % 2][k / 2]};
    MF_THREAD uint32_t* codes = from.runs[k].words;
    const bool alternates = alternates_bytes(kLength, kBits);
    codes[0] >>= kLength * kBits < 32 ? feature * kBits % 32 / (alternates ? 2 : 1) : 0;
    MF_UNROLL
    for (uint32_t i = 0; i < kLength; ++i) {
      values[i][k] = decode<T, kBits>(codes, alternates ? i + i / 2 * 2 : i, grouping);
    }
  }
  MF_UNROLL
  for (uint32_t i = 0; i < kLength; ++i) {
    to[i] = left_of<T>(values[i]);
  }
}

// Gives a run of the eight rows for each feature. Every lane has to call it.
template <typename T, uint32_t kLength>
MF_FUNC void runs_from(
    MF_THREAD Left<T>* to,
    const MF_THREAD AcrossRows<T, kLength>& from,
    uint32_t bits,
    uint32_t feature,
    LaneCoord coord) {
  if (bits == 4) {
    decode_across<T, kLength, 4>(to, from, feature, coord);
  } else if (bits == 8) {
    decode_across<T, kLength, 8>(to, from, feature, coord);
  } else {
    MF_UNROLL
    for (uint32_t i = 0; i < kLength; ++i) {
      to[i] = left_of<T>(across(from.runs, i));
    }
  }
}

}  // namespace mlx_fused
