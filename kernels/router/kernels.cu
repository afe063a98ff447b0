// The CUDA entry point of the router.
#include "kernels/common/entry.h"
#include "kernels/router/gpu.h"

namespace mlx_fused::router {
namespace {

__global__ void __launch_bounds__(kMaxThreads)
    route(Buffers buffers, const __grid_constant__ Args args) {
  extern __shared__ uint32_t memory[];
  route_thread(buffers, args, blockIdx.x, threadIdx.x, blockDim.x, memory);
}

const void* choose_route(ElementType, const void*) { return host_symbol(route); }

}  // namespace

extern const CudaEntry cuda_entries[] = {{"route", choose_route}, {}};

}  // namespace mlx_fused::router
