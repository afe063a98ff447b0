// The choices of the plans that tests and `mlx-fused bench` can force.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>

#include "csrc/backend/backend.h"

namespace mlx_fused {

// They are read when an op is evaluated. Zero leaves a choice to the plan.
struct Tuning {
  std::atomic<uint32_t> cores = 0;
  std::atomic<bool> split = false;
  std::atomic<uint32_t> heads_per_thread = 0;
  std::atomic<uint32_t> most_spans = 0;
  std::atomic<uint32_t> most_workers = 0;
};

inline Tuning& tuning() {
  static Tuning forced;
  return forced;
}

inline uint32_t forced_or(uint32_t forced, uint32_t planned) { return forced ? forced : planned; }

// The cores that a plan tries to fill. It is a power of two, so that work divides evenly.
inline uint32_t cores_to_fill(const Backend& backend) {
  return std::bit_floor(forced_or(tuning().cores, backend.cores()));
}

}  // namespace mlx_fused
