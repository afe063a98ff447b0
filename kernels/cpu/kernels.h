#pragma once

#include "kernels/args.h"

namespace mlx_fused::cpu {

struct Task {
  Kernel kernel;
  Format format;
  Options options;
  const void* args;      // The kernel's struct of arguments.
  void* const* buffers;  // In the order of its binding indices.
};

// Does units `begin` to `end` of a task: items for silu_mul, and tokens for the other kernels.
using Run = void(const Task& task, uint32_t begin, uint32_t end);

// kernels.cpp is compiled once for each instruction set of the target.
Run run_baseline, run_avx2, run_avx512;

}  // namespace mlx_fused::cpu
