// copy_blocks on the CPU. The C library's copy suits every instruction set.
#include <cstring>

#include "kernels/blocks/args.h"
#include "kernels/common/entry.h"

namespace mlx_fused::blocks {
namespace {

// A unit is one pair in one pool.
void copy_blocks(const CpuTask& task, uint32_t begin, uint32_t end) {
  Buffers b;
  std::memcpy(&b, task.buffers, sizeof b);
  const Args& a = *static_cast<const Args*>(task.args);
  for (uint32_t unit = begin; unit < end; ++unit) {
    const uint32_t pool = unit / a.pairs;
    const Geometry& g = a.pools[pool];
    const Move move = find_move(b.pairs, a, pool, unit % a.pairs);
    const uint32_t together = g.strides[0] == g.piece_bytes ? g.sizes[0].value : 1;
    for (uint32_t piece = 0; move.from != move.to && piece < g.pieces; piece += together) {
      uint8_t* at = b.pools[pool] + offset_of_piece(g, piece);
      std::memcpy(at + move.to, at + move.from, size_t(together) * g.piece_bytes);
    }
  }
}

}  // namespace

extern constexpr CpuEntry MLX_FUSED_CPU_ENTRIES[] = {{"copy_blocks", copy_blocks}, {}};

}  // namespace mlx_fused::blocks
