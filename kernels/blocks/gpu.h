// The body of copy_blocks on Metal and CUDA.
#pragma once

#include "kernels/blocks/args.h"

namespace mlx_fused {
namespace blocks {

template <typename Piece>
MF_FUNC void copy_piece(MF_DEVICE uint8_t* at, Move move) {
  *(MF_DEVICE Piece*)(at + move.to) = *(MF_DEVICE Piece*)(at + move.from);
}

// A threadgroup's position is its pair, its share of the block, and its pool.
MF_FUNC void copy_thread(
    Pairs pairs, MF_DEVICE uint8_t* pool, const MF_CONSTANT Args& a, uint3 group, uint32_t tid) {
  const MF_CONSTANT Geometry& g = a.pools[group.z];
  const Move move = find_move(pairs, a, group.z, group.x);
  const uint32_t end = move.from == move.to ? 0 : g.pieces;
  for (uint32_t piece = group.y * kMaxThreads + tid; piece < end; piece += a.threads) {
    MF_DEVICE uint8_t* at = pool + offset_of_piece(g, piece);
    if (g.piece_bytes == 16) {
      copy_piece<uint4>(at, move);
    } else if (g.piece_bytes == 8) {
      copy_piece<uint2>(at, move);
    } else if (g.piece_bytes == 4) {
      copy_piece<uint32_t>(at, move);
    } else if (g.piece_bytes == 2) {
      copy_piece<uint16_t>(at, move);
    } else {
      copy_piece<uint8_t>(at, move);
    }
  }
}

}  // namespace blocks
}  // namespace mlx_fused
