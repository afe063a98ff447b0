// Follows a pool back through the graph, along the arrays that share its buffer.
#pragma once

#include <string_view>

#include "csrc/primitive.h"

namespace mlx_fused {

inline bool is_pending(const mx::array& x) {
  return x.has_primitive() && x.status() == mx::array::unscheduled;
}

// MLX exports few of its primitives' types, so they are recognised by name.
inline bool is_named(const mx::array& x, std::string_view name) {
  return name == x.primitive().name();
}

// Whether this thread is inside mx.compile, mx.grad, mx.vmap or another transform.
bool is_tracing();

// Whether a traced pool is an argument of the function, or a view or an update of one.
bool comes_from_arguments(const mx::array& pool);

// Appends what mx.depends has put before `pool`. That op launches nothing, and GPUs order kernels
// by the buffers that they name, so the write has to name these arrays itself.
void append_dependencies(Arrays& inputs, const mx::array& pool);

}  // namespace mlx_fused
