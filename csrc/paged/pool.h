// A pool's arrays, what their axes mean, and how a kernel is told about them.
#pragma once

#include "kernels/paged/args.h"
#include "mlx/array.h"

namespace mlx_fused {

namespace mx = mlx::core;

// A plain pool has only rows. A quantized one is the triple of mx.quantize.
struct Pool {
  const mx::array* rows = nullptr;
  const mx::array* scales = nullptr;
  const mx::array* biases = nullptr;

  bool is_quantized() const { return scales; }
};

// The axes of a pool's arrays. A flat pool has blocks of one slot, and no offset axis.
// With `heads_first`, the layout is [blocks, heads, block_size, head size].
struct PoolAxes {
  PoolAxes(const mx::array& rows, bool heads_first)
      : offset(
            rows.ndim() == 3  ? -1
                : heads_first ? 2
                              : 1),
        head(offset == 1 ? 2 : 1),
        blocks(rows.shape(0)),
        block_size(offset < 0 ? 1 : rows.shape(offset)) {}

  int offset;
  int head;
  int blocks;
  int block_size;
};

// The pool has passed check_pool, and is evaluated.
PoolArgs describe_pool(const Pool& pool, bool heads_first, uint32_t head_size);

// The table may be null.
Paging describe_paging(uint32_t blocks, uint32_t block_size, const mx::array* block_table);

}  // namespace mlx_fused
