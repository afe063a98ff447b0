// Turns a slot, or a position in a sequence, into an address. Index arrays may hold anything: a
// place is either inside the pools or nowhere.
#pragma once

#include "kernels/paged/args.h"

namespace mlx_fused {

enum : uint32_t { kNowhere = 0xffffffffu, kMaxIndex = 0x7fffffffu };

struct Place {
  uint32_t block;  // Or kNowhere.
  uint32_t offset;
};

MF_FUNC Place place_of_slot(const MF_CONSTANT Paging& paging, uint64_t slot) {
  Place place = {kNowhere, 0};
  if (slot < uint64_t(paging.blocks) * paging.block_size.value) {
    place.block = divide(uint32_t(slot), paging.block_size);
    place.offset = uint32_t(slot) - place.block * paging.block_size.value;
  }
  return place;
}

MF_FUNC Place place_of_position(
    const MF_CONSTANT Paging& paging,
    const MF_DEVICE uint8_t* table,
    uint32_t sequence,
    uint64_t position) {
  Place place = {kNowhere, 0};
  if (position > kMaxIndex) {
    return place;
  }
  const uint32_t column = divide(uint32_t(position), paging.block_size);
  if (column >= paging.table_columns) {
    return place;
  }
  const uint64_t block = paging.table.type == kNoIndex
      ? uint64_t(sequence)
      : uint64_t(read_index(table, paging.table, column, sequence));
  if (block < paging.blocks) {
    place.block = uint32_t(block);
    place.offset = uint32_t(position) - column * paging.block_size.value;
  }
  return place;
}

// The elements from the start of one of a pool's arrays to a head's row.
MF_FUNC int64_t row_offset(const MF_CONSTANT PoolStrides& pool, Place place, uint32_t head) {
  return int64_t(place.block) * pool.block + int64_t(place.offset) * pool.offset +
      int64_t(head) * pool.head;
}

}  // namespace mlx_fused
