// Finds a token's position, and its place in the pools.
#pragma once

#include "kernels/paged/address.h"
#include "kernels/rope/args.h"

namespace mlx_fused {
namespace rope {

struct Token {
  int64_t position;
  Place place;
};

MF_FUNC Token locate_listed(IndexBuffers b, const MF_CONSTANT LocateArgs& a, uint32_t index) {
  const Token token = {
      read_index(b.positions, a.positions, index) + a.first_position,
      place_of_slot(a.paging, uint64_t(read_index(b.slots, a.slots, index)) + a.first_index)};
  return token;
}

MF_FUNC Token locate_ragged(IndexBuffers b, const MF_CONSTANT LocateArgs& a, uint32_t index) {
  Token token = {0, {kNowhere, 0}};
  if (a.sequences == 0) {
    return token;
  }
  const uint32_t sequence = find_sequence(b.cu_seqlens, a.cu_seqlens, a.sequences, index);
  const int64_t begin = read_index(b.cu_seqlens, a.cu_seqlens, sequence);
  const int64_t end = read_index(b.cu_seqlens, a.cu_seqlens, sequence + 1);
  const int64_t held = read_index(b.seqlens, a.seqlens, sequence);
  if (begin < 0 || begin > int64_t(index) || end <= int64_t(index)) {
    return token;
  }
  const uint64_t position = uint64_t(held) + uint64_t(int64_t(index) - begin);
  token.position = int64_t(position);
  token.place = place_of(a.paging, look_up(a.paging, b.block_table, sequence, position));
  return token;
}

// Token `index` of sequence `sequence`. Only kSequential has more than one sequence in this sense.
MF_FUNC Token locate(
    IndexBuffers b,
    const MF_CONSTANT RopeArgs& a,
    uint32_t locator,
    uint32_t sequence,
    uint32_t index) {
  if (locator == kListed) {
    return locate_listed(b, a.locate, index);
  }
  if (locator == kRagged) {
    return locate_ragged(b, a.locate, index);
  }
  const int64_t at = offset_of(a.sequences, kOffsetsOperand, sequence);
  const uint64_t first =
      uint64_t(read_index_at(b.offsets, a.locate.offsets, at)) + uint64_t(a.locate.first_position);
  Token token = {int64_t(first + index), {sequence, a.locate.first_index + index}};
  if (a.locate.slots.type != kNoIndex) {
    const int64_t slot = read_index(b.slots, a.locate.slots, index, sequence);
    token.place = place_of_slot(a.locate.paging, uint64_t(slot));
  }
  return token;
}

// Where the first head of a token's K or V goes in its recent pool, or null.
template <typename T>
MF_FUNC MF_DEVICE typename T::Bits* recent_row(
    const MF_THREAD RopeBuffers<T>& b,
    const MF_CONSTANT RopeArgs& a,
    uint32_t which,
    uint32_t sequence,
    uint32_t index) {
  const uint64_t slot = uint64_t(read_index(b.recent_slots, a.recent_slots, index, sequence));
  if (slot >= a.recent_capacity) {
    return nullptr;
  }
  const MF_CONSTANT Part& part = a.parts[which];
  return (which == kPartK ? b.k_recent : b.v_recent) + slot * part.heads * part.size;
}

// The whole of locate_tokens for one token.
MF_FUNC void locate_token(LocateBuffers b, const MF_CONSTANT LocateArgs& a, uint32_t index) {
  if (index >= a.tokens) {
    return;
  }
  const Token token = locate_ragged(b.indices, a, index);
  const int64_t limit = int64_t(kMaxIndex);
  const int64_t position = token.position < -limit ? -limit : token.position;
  const uint32_t slot = token.place.block * a.paging.block_size.value + token.place.offset;
  b.positions_out[index] = int32_t(position > limit ? limit : position);
  b.slots_out[index] = token.place.block == kNowhere ? -1 : int32_t(slot);
}

}  // namespace rope
}  // namespace mlx_fused
