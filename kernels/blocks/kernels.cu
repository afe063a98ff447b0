// The CUDA entry point of copy_blocks.
#include "kernels/blocks/gpu.h"
#include "kernels/common/entry.h"

namespace mlx_fused::blocks {
namespace {

__global__ void copy_blocks(
    const __grid_constant__ Buffers buffers, const __grid_constant__ Args args) {
  copy_thread(buffers.pairs, buffers.pools[blockIdx.z], args, blockIdx, threadIdx.x);
}

const void* choose(ElementType, const void*) { return host_symbol(copy_blocks); }

}  // namespace

extern const CudaEntry cuda_entries[] = {{"copy_blocks", choose}, {}};

}  // namespace mlx_fused::blocks
