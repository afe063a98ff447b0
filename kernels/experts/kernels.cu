// The CUDA entry points of the experts.
#include "kernels/common/entry.h"
#include "kernels/experts/gpu.h"

namespace mlx_fused::experts {
namespace {

enum Kernel { kUp, kDown, kLinear };

constexpr uint32_t most_threads(Kernel kernel) {
  return kernel == kUp ? uint32_t(kUpThreads) : uint32_t(kMaxThreads);
}

// With four bits, 1,024 threads of 64 registers on a core are faster than fewer with more.
constexpr uint32_t fewest_threadgroups(Kernel kernel, uint32_t format) {
  return format == kAffine4 || format == kMxfp4 ? 1024 / most_threads(kernel) : 0;
}

// kOnly is the format of all of the launch's matrices, which are aligned. kAbsent takes anything.
template <typename T, Kernel kKernel, uint32_t kOnly>
__global__ void __launch_bounds__(most_threads(kKernel), fewest_threadgroups(kKernel, kOnly))
    project(Buffers<T> buffers, const __grid_constant__ Args args, Options options) {
  extern __shared__ float partial[];
  options = kOnly == kAbsent
      ? Options{options.access == kWhole ? kWhole : kByElement, (1u << kAbsent) - 1}
      : Options{kWhole, 1u << kOnly};
  if constexpr (kKernel == kUp) {
    up_thread<T>(buffers, args, options, blockIdx.x, threadIdx.x, partial);
  } else if constexpr (kKernel == kDown) {
    down_thread<T>(buffers, args, options, blockIdx.x, threadIdx.x, blockDim.x, partial);
  } else {
    linear_thread<T>(buffers, args, options, blockIdx.x, threadIdx.x, blockDim.x, partial);
  }
}

template <Kernel kKernel>
const void* choose(ElementType type, const void* constants) {
  const Options& options = *static_cast<const Options*>(constants);
  const uint32_t formats = options.access == kWhole ? options.formats : 0;
  return with_element_type(type, [&](auto element) {
    using T = decltype(element);
    // The rule gives `linear` only quantized weights.
    constexpr uint32_t kLast = kKernel == kLinear ? kAffine6 : kPlain;
    return formats == 1u << kAffine4 ? host_symbol(project<T, kKernel, kAffine4>)
        : formats == 1u << kAffine8  ? host_symbol(project<T, kKernel, kAffine8>)
        : formats == 1u << kMxfp4    ? host_symbol(project<T, kKernel, kMxfp4>)
        : formats == 1u << kLast     ? host_symbol(project<T, kKernel, kLast>)
                                     : host_symbol(project<T, kKernel, kAbsent>);
  });
}

}  // namespace

extern const CudaEntry cuda_entries[] = {
    {"experts_up", choose<kUp>}, {"experts_down", choose<kDown>}, {"linear", choose<kLinear>}, {}};

}  // namespace mlx_fused::experts
