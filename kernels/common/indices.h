// Reads index arrays, which may be int32, uint32 or int64, with any strides.
#pragma once

#include "kernels/common/portable.h"

namespace mlx_fused {

enum IndexType : uint32_t { kNoIndex, kInt32, kUint32, kInt64 };

// Strides count elements.
struct IndexArray {
  int64_t row_stride;
  int64_t stride;
  uint32_t type;  // An IndexType.
  uint32_t unused;
};

MF_FUNC int64_t index_offset(const MF_CONSTANT IndexArray& array, uint32_t column, uint32_t row) {
  return row * array.row_stride + column * array.stride;
}

// An element as it is stored. The high word is zero unless it has 64 bits.
struct IndexWords {
  uint32_t low;
  uint32_t high;
};

// The element `at` elements from the start, or 0 if there is no such array. It is read as two
// words, with no branch on the type, so that a GPU can have several such reads in flight.
MF_FUNC IndexWords
read_index_words(const MF_DEVICE uint8_t* data, const MF_CONSTANT IndexArray& array, int64_t at) {
  const bool wide = array.type == kInt64;
  const MF_DEVICE uint32_t* words = (const MF_DEVICE uint32_t*)data + (wide ? 2 * at : at);
  const IndexWords element = {array.type == kNoIndex ? 0 : words[0], wide ? words[1] : 0};
  return element;
}

MF_FUNC int64_t
read_index_at(const MF_DEVICE uint8_t* data, const MF_CONSTANT IndexArray& array, int64_t at) {
  const IndexWords element = read_index_words(data, array, at);
  const uint32_t sign = array.type == kInt32 ? 0 - (element.low >> 31) : 0;
  return int64_t(uint64_t(element.high | sign) << 32 | element.low);
}

MF_FUNC int64_t read_index(
    const MF_DEVICE uint8_t* data,
    const MF_CONSTANT IndexArray& array,
    uint32_t column,
    uint32_t row = 0) {
  return read_index_at(data, array, index_offset(array, column, row));
}

// The last of the sequences that starts at or before `token`, if cu_seqlens rises.
MF_FUNC uint32_t find_sequence(
    const MF_DEVICE uint8_t* cu_seqlens,
    const MF_CONSTANT IndexArray& array,
    uint32_t sequences,
    uint32_t token) {
  uint32_t sequence = 0;
  MF_NO_UNROLL
  for (uint32_t count = sequences; count > 1;) {
    const uint32_t step = count / 2;
    if (read_index(cu_seqlens, array, sequence + step) <= int64_t(token)) {
      sequence += step;
    }
    count -= step;
  }
  return sequence;
}

}  // namespace mlx_fused
