#pragma once

#include <nanobind/nanobind.h>

namespace mlx_fused {

void define_steps(nanobind::module_& module);
void define_replay(nanobind::module_& module);
void define_paged_cache(nanobind::module_& module);

}  // namespace mlx_fused
