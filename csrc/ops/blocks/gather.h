// Copies sequences out of a pool into a dense array, for code that cannot read pools.
#pragma once

#include "csrc/core/primitive.h"
#include "csrc/paged/pool.h"

namespace mlx_fused::blocks {

// Column c of sequence b is its key c + shifts[b]. It is zero if the sequence has no such key.
// The K and V of all layers share one of these, and a caller may derive from it to add its own.
struct Columns {
  Columns(mx::array table, mx::array lengths, mx::array shifts, int count);
  virtual ~Columns() = default;

  mx::array table;
  mx::array lengths;
  mx::array shifts;
  int count;
};

// The pool has the layout NHD. Returns [sequences, heads, columns, size], dequantized.
mx::array gather(
    const Pool& pool, int size, std::shared_ptr<const Columns> columns, mx::Stream stream);

// What a gather would read. Both point into its node of the graph.
struct Gathered {
  // Nothing, unless `x` is the pending result of a gather.
  static std::optional<Gathered> match(const mx::array& x);

  Pool pool;
  const Columns* columns;
};

}  // namespace mlx_fused::blocks
