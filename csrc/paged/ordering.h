// Writing a pool in place breaks MLX's rule that arrays are values. These follow a pool back
// through the graph, along the arrays that share its buffer, to keep such writes in order.
#pragma once

#include <span>

#include "csrc/core/primitive.h"

namespace mlx_fused {

// A primitive that may write pools. Each pool that it is given comes back as one of its outputs.
class PoolWriter : public FusedPrimitive {
 public:
  using FusedPrimitive::FusedPrimitive;

  // The input that this output is written over, or null if the output is no pool.
  virtual const mx::array* pool_of(size_t output, const Arrays& inputs) const = 0;

  // Whether it has nothing to do, and so launches no kernel.
  virtual bool is_idle(const Arrays& inputs) const = 0;
};

// Refuses a traced pool unless it is an argument of the function, or a view or an update of one.
void check_traced_pool(const char* op, const char* name, const mx::array& pool);

// Appends what mx.depends has put before the pools, of which some may be null. That op launches
// nothing, and GPUs order kernels by the buffers that they name. So the write has to name these
// arrays itself, in Launch::after.
void append_dependencies(Arrays& inputs, std::span<const mx::array* const> pools);

}  // namespace mlx_fused
