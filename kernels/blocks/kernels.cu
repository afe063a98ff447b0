// The CUDA entry points of copy_blocks and the gather.
#include "kernels/blocks/gpu.h"
#include "kernels/blocks/gpu_gather.h"
#include "kernels/common/entry.h"

namespace mlx_fused::blocks {
namespace {

__global__ void copy_blocks(
    const __grid_constant__ Buffers buffers, const __grid_constant__ Args args) {
  copy_thread(buffers.pairs, buffers.pools[blockIdx.z], args, blockIdx, threadIdx.x);
}

template <typename T>
__global__ void gather(
    GatherBuffers<T> buffers, const __grid_constant__ GatherArgs args, GatherOptions options) {
  gather_thread<T>(buffers, args, options, blockIdx, threadIdx.x);
}

const void* choose_copy(ElementType, const void*) { return host_symbol(copy_blocks); }

const void* choose_gather(ElementType type, const void*) {
  return with_element_type(
      type, [](auto element) { return host_symbol(gather<decltype(element)>); });
}

}  // namespace

extern const CudaEntry cuda_entries[] = {
    {"copy_blocks", choose_copy}, {"gather", choose_gather}, {}};

}  // namespace mlx_fused::blocks
