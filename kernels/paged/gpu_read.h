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
// rows. If the pool is quantized, those of their scales and of their biases follow.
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

template <typename Element, typename Base>
MF_FUNC const MF_DEVICE Element* bytes_after(const MF_DEVICE Base* base, int64_t bytes) {
  return (const MF_DEVICE Element*)((const MF_DEVICE uint8_t*)base + bytes);
}

template <typename T>
MF_FUNC void store_row_offset(
    RowReader<T> r, const MF_CONSTANT PoolArgs& a, uint32_t row, Place place) {
  const int64_t size = sizeof(typename T::Bits);
  r.offsets[row] = int64_t(uint64_t(kNoRowMark) << 32);
  if (place.block != kNowhere) {
    r.offsets[row] = row_offset(a.rows, place, r.head) * (r.bits ? 4 : size);
    if (r.bits) {
      r.offsets[kOffsetRows + row] = row_offset(a.scales, place, r.head) * size;
      r.offsets[2 * kOffsetRows + row] = row_offset(a.biases, place, r.head) * size;
    }
  }
}

// Fetches kLength elements of a row from `feature` on, or as many words of its codes. What lies
// outside the row, or in a row that is not to be read, is zero.
template <typename Element, uint32_t kLength, typename T>
MF_FUNC void fetch_run(
    MF_THREAD uint32_t* to,
    RowReader<T> r,
    const MF_CONSTANT PoolArgs& a,
    uint32_t row,
    uint32_t feature) {
  typedef typename Element::Bits Bits;
  const int64_t offset = r.offsets[row];
  const uint32_t first = r.bits ? feature * r.bits / 32 : feature;
  Run<Element, kLength> run = {};
  if (r.whole) {
    if (is_row(offset) && feature < r.size) {
      const MF_DEVICE Bits* from =
          bytes_after<Bits>((const MF_DEVICE Bits*)r.pool.rows + first, offset);
      run = r.streams ? stream_whole<Element, kLength>(from) : read_whole<Element, kLength>(from);
    }
  } else if (is_row(offset) && feature < r.size) {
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
  Grouping<uint32_t> bits = {0, 0};
  if (is_row(r.offsets[row]) && feature < r.size) {
    bits.scale =
        *bytes_after<Bits>(r.pool.scales + group * a.scales.feature, r.offsets[kOffsetRows + row]);
    bits.bias = *bytes_after<Bits>(
        r.pool.biases + group * a.biases.feature, r.offsets[2 * kOffsetRows + row]);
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
MF_FUNC Run<T, 8> decode_along(const MF_THREAD AlongRow<T>& from, uint32_t r) {
  float values[8];
  MF_UNROLL
  for (uint32_t i = 0; i < 8; ++i) {
    values[i] = decode<T, kBits>(from.words, 8 * r + i, widen_grouping<T>(from.grouping));
  }
  return run_of<T, 8>(values);
}

template <typename T>
MF_FUNC Run<T, 8> run_from(const MF_THREAD AlongRow<T>& from, uint32_t bits, uint32_t r) {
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
  return run;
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

template <typename T, uint32_t kLength, uint32_t kBits>
MF_FUNC void decode_across(
    MF_THREAD Run<T, 8>* to, AcrossRows<T, kLength> from, uint32_t feature, LaneCoord coord) {
  float values[kLength][8];
  MF_UNROLL
  for (uint32_t k = 0; k < 8; ++k) {
    const Grouping<float> own = widen_grouping<T>(from.groupings[k % 2]);
    const LaneCoord owner = {coord.row / 4 * 4 + k / 2, coord.part};
    const Grouping<float> grouping = {
        from_lane(own.scale, lane_at(owner)), from_lane(own.bias, lane_at(owner))};
    from.runs[k].words[0] >>= kLength * kBits < 32 ? feature * kBits % 32 : 0;
    MF_UNROLL
    for (uint32_t i = 0; i < kLength; ++i) {
      values[i][k] = decode<T, kBits>(from.runs[k].words, i, grouping);
    }
  }
  MF_UNROLL
  for (uint32_t i = 0; i < kLength; ++i) {
    to[i] = run_of<T, 8>(values[i]);
  }
}

// Gives a run of the eight rows for each feature. Every lane has to call it.
template <typename T, uint32_t kLength>
MF_FUNC void runs_from(
    MF_THREAD Run<T, 8>* to,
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
      to[i] = across(from.runs, i);
    }
  }
}

}  // namespace mlx_fused
