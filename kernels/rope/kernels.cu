// The CUDA entry points of the RoPE family. Options that decide the use of registers are template
// parameters. The rest stay uniform branches, which keeps the number of kernels small.
#include "kernels/common/entry.h"
#include "kernels/rope/gpu.h"

namespace mlx_fused::rope {
namespace {

// What a kernel has beyond the rotation.
enum class Extras { none, norm, all };

// A call of a few tokens takes as long as one thread's instructions do. So the usual one gets a
// kernel with its locator, and without the code of other angles, pairings and paths.
constexpr uint32_t kAnyLocator = ~0u;

// kHeads is the heads per thread of a kernel that moves whole chunks, or 0 for any other.
template <typename T, Extras kExtras, uint32_t kHeads, uint32_t kLocator = kAnyLocator>
__global__ void __launch_bounds__(kMaxThreads, 2) rope(
    const __grid_constant__ RopeBuffers<T> buffers,
    const __grid_constant__ RopeArgs args,
    Options options) {
  extern __shared__ uint4 memory[];
  options.norm = options.norm && kExtras != Extras::none;
  options.quantize = options.quantize && kExtras == Extras::all;
  options.access = kHeads ? kWhole : options.access == kByElement ? kByElement : kByHalf;
  options.heads_per_thread = kHeads ? kHeads : options.heads_per_thread;
  if (kLocator != kAnyLocator) {
    options.locator = kLocator;
    options.angles = kTurns;
    options.traditional = false;
    options.only_part = kParts;
  }
  rope_thread<T>(buffers, args, options, blockIdx.x, threadIdx.x, memory);
}

__global__ void locate_tokens(LocateBuffers buffers, const __grid_constant__ LocateArgs args) {
  locate_token(buffers, args, blockIdx.x * blockDim.x + threadIdx.x);
}

template <typename T, Extras kExtras>
const void* choose_locator(const Options& o) {
  if constexpr (T::kWidth == 8 && kExtras != Extras::all) {
    if (o.angles == kTurns && !o.traditional && o.only_part == kParts && o.locator != kRagged) {
      return o.locator == kListed ? host_symbol(rope<T, kExtras, 1, kListed>)
                                  : host_symbol(rope<T, kExtras, 1, kSequential>);
    }
  }
  return host_symbol(rope<T, kExtras, 1>);
}

template <typename T, Extras kExtras>
const void* choose_heads(const Options& options) {
  constexpr Extras kGeneral = kExtras == Extras::none ? kExtras : Extras::all;
  return options.access != kWhole     ? host_symbol(rope<T, kGeneral, 0>)
      : options.heads_per_thread == 1 ? choose_locator<T, kExtras>(options)
      : options.heads_per_thread == 2 ? host_symbol(rope<T, kExtras, 2>)
                                      : host_symbol(rope<T, kExtras, kMaxHeadsPerThread>);
}

const void* choose_rope(ElementType type, const void* constants) {
  const Options& options = *static_cast<const Options*>(constants);
  return with_element_type(type, [&](auto element) {
    using T = decltype(element);
    return options.quantize ? choose_heads<T, Extras::all>(options)
        : options.norm      ? choose_heads<T, Extras::norm>(options)
                            : choose_heads<T, Extras::none>(options);
  });
}

const void* choose_locate_tokens(ElementType, const void*) { return host_symbol(locate_tokens); }

}  // namespace

extern const CudaEntry cuda_entries[] = {
    {"rope", choose_rope}, {"locate_tokens", choose_locate_tokens}, {}};

}  // namespace mlx_fused::rope
