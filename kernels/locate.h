// Finds a token's position and its place in the pools. Index arrays may hold anything: a place is
// either inside the pools or nowhere.
#pragma once

#include "kernels/rope_args.h"

namespace mlx_fused {

enum : uint32_t { kNowhere = 0xffffffffu, kMaxIndex = 0x7fffffffu };

struct Place {
  int64_t position;
  uint32_t block;  // kNowhere if the token is not written.
  uint32_t offset;
};

MF_FUNC int64_t index_offset(const MF_CONSTANT IndexArray& array, uint32_t column, uint32_t row) {
  return row * array.row_stride + column * array.stride;
}

// The element `at` elements from the start, or 0 if there is no such array. It is read as two
// words, with no branch on the type, so that a GPU can have several such reads in flight.
MF_FUNC int64_t
read_index_at(const MF_DEVICE uint8_t* data, const MF_CONSTANT IndexArray& array, int64_t at) {
  const bool wide = array.type == kInt64;
  const MF_DEVICE uint32_t* words = (const MF_DEVICE uint32_t*)data + (wide ? 2 * at : at);
  const uint32_t low = array.type == kNoIndex ? 0 : words[0];
  const uint32_t high = wide ? words[1] : 0;
  const uint32_t sign = array.type == kInt32 ? 0 - (low >> 31) : 0;
  return int64_t(uint64_t(high | sign) << 32 | low);
}

MF_FUNC int64_t read_index(
    const MF_DEVICE uint8_t* data,
    const MF_CONSTANT IndexArray& array,
    uint32_t column,
    uint32_t row = 0) {
  return read_index_at(data, array, index_offset(array, column, row));
}

MF_FUNC Place locate_listed(IndexBuffers indices, const MF_CONSTANT LocateArgs& a, uint32_t token) {
  Place place = {read_index(indices.positions, a.positions, token), kNowhere, 0};
  const uint64_t slot = uint64_t(read_index(indices.slots, a.slots, token));
  if (slot < uint64_t(a.blocks) * a.block_size.value) {
    place.block = divide(uint32_t(slot), a.block_size);
    place.offset = uint32_t(slot) - place.block * a.block_size.value;
  }
  return place;
}

// The last sequence that starts at or before `token`, if cu_seqlens rises.
MF_FUNC uint32_t
find_sequence(const MF_DEVICE uint8_t* starts, const MF_CONSTANT LocateArgs& a, uint32_t token) {
  uint32_t sequence = 0;
  MF_NO_UNROLL
  for (uint32_t count = a.sequences; count > 1;) {
    const uint32_t step = count / 2;
    if (read_index(starts, a.slots, sequence + step) <= int64_t(token)) {
      sequence += step;
    }
    count -= step;
  }
  return sequence;
}

MF_FUNC Place locate_ragged(IndexBuffers indices, const MF_CONSTANT LocateArgs& a, uint32_t token) {
  Place place = {0, kNowhere, 0};
  if (a.sequences == 0) {
    return place;
  }
  const uint32_t sequence = find_sequence(indices.slots, a, token);
  const int64_t begin = read_index(indices.slots, a.slots, sequence);
  const int64_t end = read_index(indices.slots, a.slots, sequence + 1);
  const int64_t held = read_index(indices.positions, a.positions, sequence);
  if (begin < 0 || begin > int64_t(token) || end <= int64_t(token)) {
    return place;
  }
  const uint64_t position = uint64_t(held) + uint64_t(int64_t(token) - begin);
  place.position = int64_t(position);
  if (position > kMaxIndex) {
    return place;
  }
  const uint32_t column = divide(uint32_t(position), a.block_size);
  if (column >= a.table_columns) {
    return place;
  }
  const uint64_t block = a.block_table.type == kNoIndex
      ? uint64_t(sequence)
      : uint64_t(read_index(indices.block_table, a.block_table, column, sequence));
  if (block < a.blocks) {
    place.block = uint32_t(block);
    place.offset = uint32_t(position) - column * a.block_size.value;
  }
  return place;
}

// Token `index` of sequence `sequence`. Only kSequential has more than one sequence in this sense.
MF_FUNC Place locate(
    IndexBuffers indices,
    const MF_CONSTANT RopeArgs& a,
    uint32_t locator,
    uint32_t sequence,
    uint32_t index) {
  if (locator == kListed) {
    return locate_listed(indices, a.locate, index);
  }
  if (locator == kRagged) {
    return locate_ragged(indices, a.locate, index);
  }
  const int64_t at = offset_of(a.sequences, kOffsetsOperand, sequence);
  const uint64_t first = uint64_t(read_index_at(indices.positions, a.locate.positions, at)) +
      uint64_t(a.locate.first_position);
  const Place place = {int64_t(first + index), sequence, a.locate.first_index + index};
  return place;
}

MF_FUNC int64_t row_offset(const MF_CONSTANT PoolStrides& pool, Place place, uint32_t head) {
  return int64_t(place.block) * pool.block + int64_t(place.offset) * pool.offset +
      int64_t(head) * pool.head;
}

// The whole of locate_tokens for one token.
MF_FUNC void locate_token(LocateBuffers b, const MF_CONSTANT LocateArgs& a, uint32_t token) {
  if (token >= a.tokens) {
    return;
  }
  const Place place = locate_ragged(b.indices, a, token);
  const int64_t limit = int64_t(kMaxIndex);
  const int64_t position = place.position < -limit ? -limit : place.position;
  b.positions_out[token] = int32_t(position > limit ? limit : position);
  b.slots_out[token] =
      place.block == kNowhere ? -1 : int32_t(place.block * a.block_size.value + place.offset);
}

}  // namespace mlx_fused
