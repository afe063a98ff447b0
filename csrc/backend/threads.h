#pragma once

#include <cstdint>
#include <functional>

namespace mlx_fused {

// The most threads that one call uses, the caller's included.
uint32_t max_threads();

// Calls body(begin, end) over ranges that cover 0 to `count`, on up to `threads` threads.
void parallel_for(
    uint32_t count, uint32_t threads, const std::function<void(uint32_t, uint32_t)>& body);

}  // namespace mlx_fused
