#pragma once

#include <nanobind/nanobind.h>

namespace mlx_fused {

void define_ops(nanobind::module_& module);

}  // namespace mlx_fused
