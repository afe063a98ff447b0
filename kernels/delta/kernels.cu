// The CUDA entry point of the gated delta step.
#include "kernels/common/entry.h"
#include "kernels/delta/gpu.h"

namespace mlx_fused::delta {
namespace {

// Nearly every model has keys of 128 and four taps.
constexpr uint32_t kUsualTurns = 128 / kTurn, kUsualTaps = 4;

template <typename T, bool kIsUsual>
__global__ void __launch_bounds__(kMaxThreads)
    step(Buffers<T> buffers, const __grid_constant__ Args args, Options options) {
  extern __shared__ float4 memory[];
  options.access = kIsUsual || options.access == kWhole ? kWhole : kByElement;
  options.turns = kIsUsual ? kUsualTurns : options.turns;
  options.taps = kIsUsual ? kUsualTaps : options.taps;
  step_thread<T>(buffers, args, options, blockIdx.x, threadIdx.x, &memory->x);
}

const void* choose_step(ElementType type, const void* constants) {
  const Options& o = *static_cast<const Options*>(constants);
  const bool is_usual = o.access == kWhole && o.turns == kUsualTurns && o.taps == kUsualTaps;
  return with_element_type(type, [&](auto element) {
    using T = decltype(element);
    return is_usual ? host_symbol(step<T, true>) : host_symbol(step<T, false>);
  });
}

}  // namespace

extern const CudaEntry cuda_entries[] = {{"gated_delta", choose_step}, {}};

}  // namespace mlx_fused::delta
