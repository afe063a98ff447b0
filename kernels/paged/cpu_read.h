// Reads a pool's rows on the CPU, in any format.
#pragma once

#include "kernels/common/cpu/rows.h"
#include "kernels/paged/address.h"

namespace mlx_fused::cpu {
namespace {

template <typename T>
MF_FUNC float widen_one(typename T::Bits bits) {
  const typename T::Bits padded[kBlock] = {bits};
  return read_block<T>(padded).even[0];
}

// One head of a pool.
template <typename T>
struct HeadReader {
  PoolInputs<T> pool;
  const PoolArgs& a;
  uint32_t head;
  uint32_t size;

  uint32_t blocks() const { return (size + kBlock - 1) / kBlock; }

  // Writes whole blocks. What lies past the row's end is zero, and so is a row that is nowhere.
  MF_FUNC void read_row(Block* to, Place place) const {
    if (place.block == kNowhere) {
      std::memset(to, 0, blocks() * sizeof(Block));
    } else if (a.bits == 4) {
      dequantize<Bytes, 4>(to, place);
    } else if (a.bits == 8) {
      dequantize<Shorts, 8>(to, place);
    } else {
      const Row<T> row(pool.rows + row_offset(a.rows, place, head), a.rows.feature);
      for_blocks(size, row.stride == 1, [&](uint32_t at, auto count) {
        to[at / kBlock] = row.load(at, count);
      });
    }
  }

  MF_FUNC void prefetch_row(Place place, uint32_t of_head) const {
    if (place.block != kNowhere && a.rows.feature == 1) {
      const size_t element = a.bits ? 4 : sizeof(typename T::Bits);
      const char* row =
          reinterpret_cast<const char*>(pool.rows) + row_offset(a.rows, place, of_head) * element;
      for (size_t at = 0; at < (a.bits ? size * a.bits / 8 : size * element); at += 64) {
        __builtin_prefetch(row + at, 0, 2);
      }
    }
  }

 private:
  // A lane of `Pairs` has two codes.
  template <typename Pairs, uint32_t kBits>
  MF_FUNC void dequantize(Block* to, Place place) const {
    constexpr uint32_t kWords = sizeof(Pairs) / 4;
    const int64_t stride = a.rows.feature;
    auto* words = reinterpret_cast<const uint32_t*>(pool.rows) + row_offset(a.rows, place, head);
    const auto* scales = pool.scales + row_offset(a.scales, place, head);
    const auto* biases = pool.biases + row_offset(a.biases, place, head);
    for (uint32_t group = 0; group < size >> a.log2_group_size; ++group) {
      const Floats scale = Vector::splat(widen_one<T>(scales[group * a.scales.feature]));
      const Floats bias = Vector::splat(widen_one<T>(biases[group * a.biases.feature]));
      for (uint32_t i = 0; i < (1u << a.log2_group_size) / kBlock; ++i, words += kWords * stride) {
        uint32_t packed[kWords];
        copy(packed, 1, words, stride, kWords);
        const Words pairs = __builtin_convertvector(read<Pairs>(packed), Words);
        *to++ = {
            multiply_add(Vector::from_signed(pairs & ((1u << kBits) - 1)), scale, bias),
            multiply_add(Vector::from_signed(pairs >> kBits), scale, bias)};
      }
    }
  }
};

// Asks for the rows of `heads` heads, from the reader's own on, at one place after another. The
// processor could not foresee them.
template <typename T>
struct Prefetcher {
  HeadReader<T> reader;
  uint32_t heads;
  const Place* place;
  uint32_t head = 0;

  MF_FUNC void next() {
    reader.prefetch_row(*place, reader.head + head);
    if (++head == heads) {
      head = 0;
      ++place;
    }
  }
};

}  // namespace
}  // namespace mlx_fused::cpu
