#include "csrc/paged/pool.h"

#include "csrc/core/planning.h"

namespace mlx_fused {
namespace {

PoolStrides strides_of(const mx::array& x, bool heads_first) {
  const PoolAxes axes(x, heads_first);
  const mx::Strides& strides = x.strides();
  return {
      strides[0], axes.offset < 0 ? 0 : strides[axes.offset], strides[axes.head], strides.back()};
}

}  // namespace

PoolArgs describe_pool(const Pool& pool, bool heads_first, uint32_t head_size) {
  PoolArgs args = {};
  args.rows = strides_of(*pool.rows, heads_first);
  if (pool.is_quantized()) {
    args.scales = strides_of(*pool.scales, heads_first);
    args.biases = strides_of(*pool.biases, heads_first);
    args.bits = 32 * pool.rows->shape(-1) / head_size;
    args.log2_group_size = std::countr_zero(head_size / pool.scales->shape(-1));
  }
  return args;
}

Paging describe_paging(uint32_t blocks, uint32_t block_size, const mx::array* block_table) {
  Paging paging = {};
  paging.table = index_array(block_table);
  paging.table_columns = block_table ? block_table->shape(1) : 1;
  paging.blocks = block_size > 0 ? blocks : 0;
  paging.block_size = divisor(block_size);
  return paging;
}

}  // namespace mlx_fused
