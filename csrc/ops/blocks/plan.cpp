#include "csrc/ops/blocks/plan.h"

#include "csrc/core/planning.h"

namespace mlx_fused::blocks {
namespace {

// Enough for one large block to fill a GPU. Beyond that, a thread takes several pieces.
constexpr uint32_t kMostThreadgroupsForBlock = 1024;

Geometry geometry_of(const mx::array& pool, const Backend& backend) {
  const mx::Shape block(pool.shape().begin() + 1, pool.shape().end());
  AxisList axes = merge_axes(block, block.size(), {pool.strides().data() + 1});
  while (axes.size() < kBlockAxes) {
    axes.push_back({divisor(1), 0, {}});
  }
  const int64_t itemsize = int64_t(pool.itemsize());
  Geometry g = {};
  g.blocks = pool.size() > 0 ? pool.shape(0) : 0;
  g.block_stride = pool.strides(0) * itemsize;
  uint64_t distances = kChunkBytes | g.block_stride | (g.blocks ? backend.address(pool) : 0);
  for (uint32_t i = 0; i < kBlockAxes; ++i) {
    g.strides[i] = axes[i].strides[0] * itemsize;
    distances |= i > 0 ? g.strides[i] : axes[0].size.value * itemsize;
  }
  g.piece_bytes = uint32_t(itemsize);
  if (g.strides[0] == itemsize) {
    g.strides[0] = g.piece_bytes = 1u << std::countr_zero(distances);
    axes[0].size = divisor(uint32_t(axes[0].size.value * itemsize / g.piece_bytes));
  }
  g.pieces = axes[kBlockAxes - 1].size.value;
  for (uint32_t i = 0; i + 1 < kBlockAxes; ++i) {
    g.sizes[i] = axes[i].size;
    g.pieces *= axes[i].size.value;
  }
  return g;
}

}  // namespace

Plan plan_copy(
    const mx::array& sources,
    const mx::array& targets,
    std::span<const mx::array> pools,
    const Backend& backend) {
  Plan plan = {};
  Args& args = plan.args;
  args.sources = index_array(&sources);
  args.targets = index_array(&targets);
  args.pairs = sources.shape(0);
  uint32_t shares = 1;
  for (size_t i = 0; i < pools.size(); ++i) {
    const Geometry& g = args.pools[i] = geometry_of(pools[i], backend);
    shares = std::clamp(ceil_div(g.pieces, kMaxThreads), shares, kMostThreadgroupsForBlock);
    plan.work.bytes += size_t(2) * args.pairs * g.pieces * g.piece_bytes;
  }
  args.threads = shares * kMaxThreads;
  plan.grid = {{args.pairs, shares, uint32_t(pools.size())}, {kMaxThreads}};
  plan.work.units = args.pairs * uint32_t(pools.size());
  return plan;
}

}  // namespace mlx_fused::blocks
