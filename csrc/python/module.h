#pragma once

#include <nanobind/nanobind.h>

namespace mlx_fused {

void define_graph(nanobind::module_& module);
void define_ops(nanobind::module_& module);

}  // namespace mlx_fused
