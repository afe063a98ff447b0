// Copies sequences out of a pool into a dense array, for code that cannot read pools.
#pragma once

#include "csrc/core/primitive.h"
#include "csrc/paged/recent.h"

namespace mlx_fused::blocks {

// Column c of sequence b is its key c + shifts[b]. It is zero if the sequence has no such key.
// The K and V of all layers share one of these, and a caller may derive from it to add its own.
struct Columns {
  Columns(
      mx::array table,
      mx::array lengths,
      mx::array shifts,
      int count,
      std::optional<RecentIndices> recent);
  virtual ~Columns() = default;

  mx::array table;
  mx::array lengths;
  mx::array shifts;
  int count;
  std::optional<RecentIndices> recent;
};

// A pool with the layout NHD. It has a recent one if the columns have indices for that.
struct Source {
  Pool pool;
  const mx::array* recent = nullptr;
  bool has_hadamard = false;
};

// Returns [sequences, heads, columns, size], dequantized.
mx::array gather(
    const Source& source, int size, std::shared_ptr<const Columns> columns, mx::Stream stream);

// What a gather would read. It points into its node of the graph.
struct Gathered : Source {
  // Nothing, unless `x` is the pending result of a gather.
  static std::optional<Gathered> match(const mx::array& x);

  const Columns* columns;
};

}  // namespace mlx_fused::blocks
