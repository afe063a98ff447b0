// CUDA entry points. Options that decide register or shared memory use are template parameters;
// the rest stay uniform branches, which keeps the number of kernels small.
#include "kernels/gpu/kernels_cuda.h"
#include "kernels/gpu/moe.h"
#include "kernels/gpu/rope.h"

namespace mlx_fused {
namespace {

// What a kernel has beyond the rotation.
enum class Extras { none, norm, all };

// kHeads is the heads per thread of a kernel that moves whole chunks, or 0 for any other.
template <typename T, Extras kExtras, uint32_t kHeads>
__global__ void __launch_bounds__(kMaxThreads, 2) rope(
    const __grid_constant__ RopeBuffers<T> buffers,
    const __grid_constant__ RopeArgs args,
    Options options,
    Kernel kernel) {
  __shared__ float notes[kExtras != Extras::none ? 2 * kCellsOnCuda : 1];
  __shared__ uint4 rows[kExtras == Extras::all ? 2 * kCellsOnCuda : 1];
  options.norm = options.norm && kExtras != Extras::none;
  options.quantize = options.quantize && kExtras == Extras::all;
  options.access = kHeads ? kWhole : options.access == kByElement ? kByElement : kByHalf;
  options.heads_per_thread = kHeads ? kHeads : options.heads_per_thread;
  uint32_t group = blockIdx.x;
  if (kernel != Kernel::rope_fused) {
    group += args.parts[uint32_t(kernel) - uint32_t(Kernel::rope_q)].first_threadgroup;
  }
  rope_thread<T>(buffers, args, options, part_of(args, group), group, threadIdx.x, notes, rows);
}

__global__ void locate_tokens(
    LocateBuffers buffers, const __grid_constant__ LocateArgs args, Options, Kernel) {
  locate_token(buffers, args, blockIdx.x * blockDim.x + threadIdx.x);
}

template <typename T>
__global__ void silu_mul(
    SiluBuffers<T> buffers, const __grid_constant__ SiluArgs args, Options options, Kernel) {
  silu_mul_thread<T>(buffers, args, options, blockIdx.x * blockDim.x + threadIdx.x);
}

template <typename T, bool kWholeChunks>
__global__ void __launch_bounds__(kMaxThreads) weighted_sum(
    SumBuffers<T> buffers, const __grid_constant__ SumArgs args, Options options, Kernel) {
  __shared__ float partial[kMaxSimdgroups];
  options.access = kWholeChunks ? kWhole : options.access == kByElement ? kByElement : kByHalf;
  weighted_sum_thread<T>(buffers, args, options, blockIdx.x, threadIdx.x, partial);
}

template <typename Function>
const void* symbol(Function* function) {
  return reinterpret_cast<const void*>(function);
}

template <typename T, Extras kExtras>
const void* find_rope(const Options& options) {
  if (options.access != kWhole) {
    return symbol(rope < T, kExtras == Extras::none ? kExtras : Extras::all, 0 >);
  }
  return options.heads_per_thread == 1 ? symbol(rope<T, kExtras, 1>)
      : options.heads_per_thread == 2  ? symbol(rope<T, kExtras, 2>)
                                       : symbol(rope<T, kExtras, kMaxHeadsPerThread>);
}

template <typename T>
const void* find(Kernel kernel, const Options& options) {
  switch (kernel) {
    case Kernel::locate_tokens:
      return symbol(locate_tokens);
    case Kernel::silu_mul:
      return symbol(silu_mul<T>);
    case Kernel::weighted_sum:
      return symbol(options.access == kWhole ? weighted_sum<T, true> : weighted_sum<T, false>);
    default:
      return options.quantize ? find_rope<T, Extras::all>(options)
          : options.norm      ? find_rope<T, Extras::norm>(options)
                              : find_rope<T, Extras::none>(options);
  }
}

}  // namespace

const void* find_cuda_kernel(Kernel kernel, Format format, const Options& options) {
  return format == Format::float32 ? find<Float32>(kernel, options)
      : format == Format::float16  ? find<Float16>(kernel, options)
                                   : find<BFloat16>(kernel, options);
}

}  // namespace mlx_fused
