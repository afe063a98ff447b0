// CUDA entry points. Options that decide register or shared memory use are template parameters;
// the rest stay uniform branches, which keeps the number of kernels small.
#include "kernels/gpu/kernels_cuda.h"
#include "kernels/gpu/moe.h"
#include "kernels/gpu/rope.h"

namespace mlx_fused {
namespace {

template <typename T, bool kVector, bool kNorm, bool kQuantize>
__global__ void __launch_bounds__(kMaxThreads) rope(
    const __grid_constant__ RopeBuffers<T> buffers,
    const __grid_constant__ RopeArgs args,
    Options options,
    Kernel kernel) {
  __shared__ float squares[kNorm ? kSquaresSize : 1];
  __shared__ uint4 stage[kQuantize ? kStageSize : 1];
  options.vector = kVector;
  options.norm = options.norm && kNorm;
  options.quantize = kQuantize;
  uint32_t group = blockIdx.x;
  if (kernel != Kernel::rope_fused) {
    group += args.parts[uint32_t(kernel) - uint32_t(Kernel::rope_q)].first_threadgroup;
  }
  rope_thread<T>(buffers, args, options, part_of(args, group), group, threadIdx.x, squares, stage);
}

__global__ void
locate_tokens(LocateBuffers buffers, const __grid_constant__ LocateArgs args, Options, Kernel) {
  locate_token(buffers, args, blockIdx.x * blockDim.x + threadIdx.x);
}

template <typename T>
__global__ void
silu_mul(SiluBuffers<T> buffers, const __grid_constant__ SiluArgs args, Options options, Kernel) {
  silu_mul_thread<T>(buffers, args, options, blockIdx.x * blockDim.x + threadIdx.x);
}

template <typename T, bool kVector>
__global__ void __launch_bounds__(kMaxThreads) weighted_sum(
    SumBuffers<T> buffers,
    const __grid_constant__ SumArgs args,
    Options options,
    Kernel) {
  __shared__ float partial[kMaxSimdgroups];
  options.vector = kVector;
  weighted_sum_thread<T>(buffers, args, options, blockIdx.x, threadIdx.x, partial);
}

template <typename Function>
const void* symbol(Function* function) {
  return reinterpret_cast<const void*>(function);
}

template <typename T, bool kVector>
const void* find(Kernel kernel, const Options& options) {
  switch (kernel) {
    case Kernel::locate_tokens:
      return symbol(locate_tokens);
    case Kernel::silu_mul:
      return symbol(silu_mul<T>);
    case Kernel::weighted_sum:
      return symbol(weighted_sum<T, kVector>);
    default:
      return options.quantize ? symbol(rope<T, kVector, true, true>)
          : options.norm      ? symbol(rope<T, kVector, true, false>)
                              : symbol(rope<T, kVector, false, false>);
  }
}

template <typename T>
const void* find(Kernel kernel, const Options& options) {
  return options.vector ? find<T, true>(kernel, options) : find<T, false>(kernel, options);
}

}  // namespace

const void* find_cuda_kernel(Kernel kernel, Format format, const Options& options) {
  return format == Format::float32 ? find<Float32>(kernel, options)
      : format == Format::float16  ? find<Float16>(kernel, options)
                                   : find<BFloat16>(kernel, options);
}

}  // namespace mlx_fused
