#pragma once

#include <nanobind/nanobind.h>

namespace mlx_fused {

void define_cache_update(nanobind::module_& module);
void define_hooks(nanobind::module_& module);
void define_paged_cache(nanobind::module_& module);

}  // namespace mlx_fused
