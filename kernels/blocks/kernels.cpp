// copy_blocks and the gather on the CPU.
#include <cstring>

#include "kernels/blocks/args.h"
#include "kernels/blocks/gather.h"
#include "kernels/common/entry.h"
#include "kernels/paged/cpu_hadamard.h"
#include "kernels/paged/cpu_read.h"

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

// A unit is one column of one sequence.
template <typename T>
void gather_columns(GatherBuffers<T> b, const GatherArgs& a, uint32_t begin, uint32_t end) {
  using namespace cpu;
  const Scratch<Block> widened(a.size / kBlock);
  for (uint32_t unit = begin; unit < end; ++unit) {
    const uint32_t sequence = unit / a.columns, column = unit % a.columns;
    const Place place = place_of_column(b, a, sequence, column);
    const Place recent = recent_place_of_column(b, a, sequence, column);
    for (uint32_t head = 0; head < a.heads; ++head) {
      const Row<T> to(b.dense + dense_offset(a, sequence, head, column), 1);
      if (place.block == kNowhere) {
        std::memset(to.data, 0, a.size * sizeof *to.data);
      } else if (a.pool.bits == 0) {
        const Row<T> from(b.pool.rows + row_offset(a.pool.rows, place, head), a.pool.rows.feature);
        copy_row(to, from, a.size);
      } else if (recent.block != kNowhere) {
        const PoolStrides& rows = a.recent.rows;
        copy_row(to, Row<T>(b.recent_rows + row_offset(rows, recent, head), rows.feature), a.size);
      } else {
        HeadReader<T>{b.pool, a.pool, head, a.size}.read_row(widened.data(), place);
        if (a.pool.has_hadamard) {
          hadamard_groups(widened.data(), a.size, a.pool.log2_group_size);
        }
        for_blocks(a.size, true, [&](uint32_t at, auto count) {
          to.store(at, count, widened[at / kBlock]);
        });
      }
    }
  }
}

void gather(const CpuTask& task, uint32_t begin, uint32_t end) {
  with_element_type(task.type, [&](auto element) {
    const auto buffers = cpu::read<GatherBuffers<decltype(element)>>(task.buffers);
    gather_columns(buffers, *static_cast<const GatherArgs*>(task.args), begin, end);
  });
}

}  // namespace

extern constexpr CpuEntry MLX_FUSED_CPU_ENTRIES[] = {
    {"copy_blocks", copy_blocks}, {"gather", gather}, {}};

}  // namespace mlx_fused::blocks
