// What the host hands to the kernel of copy_blocks. Strides count bytes.
#pragma once

#include "kernels/common/args.h"
#include "kernels/common/indices.h"

namespace mlx_fused {
namespace blocks {

// The pools of one launch follow the index arrays.
enum : uint32_t { kSources, kTargets, kFirstPool, kPoolsInLaunch = 24, kBlockAxes = 4 };
enum : uint32_t { kBuffers = kFirstPool + kPoolsInLaunch };

struct Pairs {
  const MF_DEVICE uint8_t* sources;
  const MF_DEVICE uint8_t* targets;
};

struct Buffers {
  Pairs pairs;
  MF_DEVICE uint8_t* pools[kPoolsInLaunch];
};

// A block is copied in pieces: the most bytes, up to a chunk, that are contiguous and aligned.
struct Geometry {
  int64_t block_stride;
  int64_t strides[kBlockAxes];    // From one piece to the next, innermost first.
  Divisor sizes[kBlockAxes - 1];  // The outermost axis has what is left.
  uint32_t piece_bytes;
  uint32_t pieces;
  uint32_t blocks;
};

struct Args {
  IndexArray sources;
  IndexArray targets;
  uint32_t pairs;
  uint32_t threads;  // On a GPU, those that share one block.
  Geometry pools[kPoolsInLaunch];
};
static_assert(sizeof(Args) == 56 + 88 * kPoolsInLaunch, "host and device must agree");

// Where a pair's blocks begin in a pool. They are equal if there is nothing to copy.
struct Move {
  int64_t from;
  int64_t to;
};

MF_FUNC Move find_move(Pairs b, const MF_CONSTANT Args& a, uint32_t pool, uint32_t pair) {
  const uint64_t source = uint64_t(read_index(b.sources, a.sources, pair));
  const uint64_t target = uint64_t(read_index(b.targets, a.targets, pair));
  const MF_CONSTANT Geometry& g = a.pools[pool];
  const bool inside = source < g.blocks && target < g.blocks;
  const Move move = {
      inside ? int64_t(source) * g.block_stride : 0, inside ? int64_t(target) * g.block_stride : 0};
  return move;
}

MF_FUNC int64_t offset_of_piece(const MF_CONSTANT Geometry& g, uint32_t piece) {
  int64_t offset = 0;
  MF_UNROLL
  for (uint32_t i = 0; i + 1 < kBlockAxes; ++i) {
    const uint32_t outer = divide(piece, g.sizes[i]);
    offset += (piece - outer * g.sizes[i].value) * g.strides[i];
    piece = outer;
  }
  return offset + piece * g.strides[kBlockAxes - 1];
}

}  // namespace blocks
}  // namespace mlx_fused
