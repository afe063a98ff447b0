// The CUDA entry points of paged_attention.
#include "kernels/attention/gpu_merge.h"
#include "kernels/common/entry.h"

namespace mlx_fused::attention {
namespace {

// How many threadgroups should fit on a multiprocessor, which limits a thread's registers.
template <typename S>
constexpr int kResident = sizeof(State<S>) <= 32 * 4 ? 4
    : sizeof(State<S>) <= 48 * 4                     ? 3
                                                     : 2;

// The usual call gets a kernel without the code of other formats and of the cap.
template <typename S, bool kPlain>
__global__ void __launch_bounds__(kAttendThreads, kResident<S>) attend(
    const __grid_constant__ Buffers<typename S::T> buffers,
    const __grid_constant__ Args args,
    Options options) {
  extern __shared__ uint4 memory[];
  options = kPlain ? Options{kWholeRows, kWholeRows, false} : options;
  attend_thread<S>(buffers, args, options, blockIdx, threadIdx.x, memory);
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    merge_spans(const __grid_constant__ Buffers<T> buffers, const __grid_constant__ Args args) {
  extern __shared__ uint4 memory[];
  merge_thread<T>(buffers, args, blockIdx, threadIdx.x, reinterpret_cast<Partial*>(memory));
}

template <uint32_t kFeatures, uint32_t kColumns, uint32_t kRegisters>
const void* choose_attend(ElementType type, const void* constants) {
  const Options& options = *static_cast<const Options*>(constants);
  const bool plain =
      options.k_format == kWholeRows && options.v_format == kWholeRows && !options.capped;
  return with_element_type(type, [&](auto element) -> const void* {
    using S = Shape<decltype(element), kFeatures, kColumns>;
    if constexpr (S::T::kWidth == 8) {
      return plain ? host_symbol(attend<S, true>) : host_symbol(attend<S, false>);
    } else if constexpr (kRegisters == 128) {
      return host_symbol(attend<S, false>);
    } else {
      return nullptr;  // The plan keeps float32 to the shapes for any GPU.
    }
  });
}

const void* choose_merge(ElementType type, const void*) {
  return with_element_type(
      type, [](auto element) { return host_symbol(merge_spans<decltype(element)>); });
}

}  // namespace

#define MF_SHAPE_ENTRY(features, columns, registers) \
  {MF_SHAPE_NAME(features, columns), choose_attend<features, columns, registers>},

extern const CudaEntry cuda_entries[] = {
    MF_SHAPES(MF_SHAPE_ENTRY){"merge_spans", choose_merge}, {}};

}  // namespace mlx_fused::attention
