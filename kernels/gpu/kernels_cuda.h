#pragma once

#include "kernels/args.h"

namespace mlx_fused {

// The host symbol of a CUDA entry point. Its parameters are the kernel's struct of buffers, its
// struct of arguments, the Options and the Kernel.
const void* find_cuda_kernel(Kernel kernel, Format format, const Options& options);

}  // namespace mlx_fused
