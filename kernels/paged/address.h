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

// An entry of the table, not yet checked. A GPU can do other work while it is on its way.
struct Lookup {
  IndexWords block;
  uint32_t offset;
};

MF_FUNC Lookup look_up(
    const MF_CONSTANT Paging& paging,
    const MF_DEVICE uint8_t* table,
    uint32_t sequence,
    uint64_t position) {
  const uint32_t column = divide(uint32_t(position) & kMaxIndex, paging.block_size);
  const bool inside = position <= kMaxIndex && column < paging.table_columns;
  Lookup lookup = {
      {inside ? sequence : kNowhere, 0}, uint32_t(position) - column * paging.block_size.value};
  if (inside && paging.table.type != kNoIndex) {
    lookup.block =
        read_index_words(table, paging.table, index_offset(paging.table, column, sequence));
  }
  return lookup;
}

// There are fewer than 2^31 blocks, so a negative int32 is past the last.
MF_FUNC Place place_of(const MF_CONSTANT Paging& paging, Lookup lookup) {
  const bool inside = lookup.block.high == 0 && lookup.block.low < paging.blocks;
  const Place place = {inside ? lookup.block.low : kNowhere, inside ? lookup.offset : 0};
  return place;
}

// The elements from the start of one of a pool's arrays to a head's row.
MF_FUNC int64_t row_offset(const MF_CONSTANT PoolStrides& pool, Place place, uint32_t head) {
  return int64_t(place.block) * pool.block + int64_t(place.offset) * pool.offset +
      int64_t(head) * pool.head;
}

}  // namespace mlx_fused
