// The CUDA entry points of the epilogue.
#include "kernels/common/entry.h"
#include "kernels/moe/gpu.h"

namespace mlx_fused::moe {
namespace {

template <typename T>
__global__ void silu_mul(
    SiluBuffers<T> buffers, const __grid_constant__ SiluArgs args, Options options) {
  silu_mul_thread<T>(buffers, args, options, blockIdx.x * blockDim.x + threadIdx.x);
}

template <typename T, bool kWholeChunks>
__global__ void __launch_bounds__(kMaxThreads)
    weighted_sum(SumBuffers<T> buffers, const __grid_constant__ SumArgs args, Options options) {
  extern __shared__ float partial[];
  options.access = kWholeChunks ? kWhole : options.access == kByElement ? kByElement : kByHalf;
  weighted_sum_thread<T>(buffers, args, options, blockIdx.x, threadIdx.x, partial);
}

const void* choose_silu_mul(ElementType type, const void*) {
  return with_element_type(
      type, [](auto element) { return host_symbol(silu_mul<decltype(element)>); });
}

const void* choose_weighted_sum(ElementType type, const void* constants) {
  const bool whole = static_cast<const Options*>(constants)->access == kWhole;
  return with_element_type(type, [&](auto element) {
    using T = decltype(element);
    return whole ? host_symbol(weighted_sum<T, true>) : host_symbol(weighted_sum<T, false>);
  });
}

}  // namespace

extern const CudaEntry cuda_entries[] = {
    {"silu_mul", choose_silu_mul}, {"weighted_sum", choose_weighted_sum}, {}};

}  // namespace mlx_fused::moe
