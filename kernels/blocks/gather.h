// What the host hands to the kernel that gathers a pool's rows into a dense array.
#pragma once

#include "kernels/paged/address.h"

namespace mlx_fused {
namespace blocks {

enum GatherBuffer : uint32_t {
  kTable,
  kLengths,
  kShifts,
  kRows,
  kScales,
  kBiases,
  kRecentTable,
  kRecentLengths,
  kRecentStarts,
  kRecentRows,
  kDense,
  kGatherBuffers
};

template <typename T>
struct GatherBuffers {
  const MF_DEVICE uint8_t* table;
  const MF_DEVICE uint8_t* lengths;
  const MF_DEVICE uint8_t* shifts;
  PoolInputs<T> pool;
  const MF_DEVICE uint8_t* recent_table;
  const MF_DEVICE uint8_t* recent_lengths;
  const MF_DEVICE uint8_t* recent_starts;
  const MF_DEVICE typename T::Bits* recent_rows;
  MF_DEVICE typename T::Bits* dense;  // [sequences, heads, columns, size], contiguous.
};

struct GatherOptions {
  uint32_t access;  // An Access.
  uint32_t bits;    // Zero unless the pool is quantized.
};

// An unquantized pool that has the last keys of each sequence too. Without one, all is zero.
struct RecentArgs {
  PoolStrides rows;
  Paging paging;
  IndexArray lengths;
  IndexArray starts;
};

struct GatherArgs {
  PoolArgs pool;
  Paging paging;
  IndexArray lengths;
  IndexArray shifts;
  RecentArgs recent;
  uint32_t heads;
  uint32_t columns;
  uint32_t size;
  Divisor chunks;  // In a row.
};
static_assert(sizeof(GatherArgs) == 360, "host and device must agree");

template <typename T>
MF_FUNC Place place_of_column(
    GatherBuffers<T> b, const MF_CONSTANT GatherArgs& a, uint32_t sequence, uint32_t column) {
  // A negative position wraps around, and so lies past the table.
  const uint64_t position = uint64_t(read_index(b.shifts, a.shifts, sequence)) + column;
  const bool held = int64_t(position) < read_index(b.lengths, a.lengths, sequence);
  return place_of(a.paging, look_up(a.paging, b.table, sequence, held ? position : ~uint64_t(0)));
}

// Of a column that the sequence holds. It is nowhere unless the column is a recent one.
template <typename T>
MF_FUNC Place recent_place_of_column(
    GatherBuffers<T> b, const MF_CONSTANT GatherArgs& a, uint32_t sequence, uint32_t column) {
  const uint64_t behind = uint64_t(read_index(b.lengths, a.lengths, sequence)) -
      uint64_t(read_index(b.shifts, a.shifts, sequence)) - column;
  const uint64_t position =
      uint64_t(read_index(b.recent_lengths, a.recent.lengths, sequence)) - behind;
  const bool held = int64_t(position) >= read_index(b.recent_starts, a.recent.starts, sequence);
  const MF_CONSTANT Paging& paging = a.recent.paging;
  return place_of(
      paging, look_up(paging, b.recent_table, sequence, held ? position : ~uint64_t(0)));
}

MF_FUNC int64_t
dense_offset(const MF_CONSTANT GatherArgs& a, uint32_t sequence, uint32_t head, uint32_t column) {
  return ((int64_t(sequence) * a.heads + head) * a.columns + column) * a.size;
}

}  // namespace blocks
}  // namespace mlx_fused
