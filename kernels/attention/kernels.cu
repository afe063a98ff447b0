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

// The usual calls get a kernel without the code of other formats and of the cap. It has whole rows
// of kBits bits in both pools. With kFull, both head sizes are the largest that the shape takes.
constexpr uint32_t kAnyOptions = ~0u;

template <typename S>
constexpr uint32_t kFullSize = S::kFeatures * kSimdWidth;

template <typename S, uint32_t kBits, bool kFull, bool kHasQv = false>
__global__ void __launch_bounds__(kAttendThreads, kResident<S>) attend(
    const __grid_constant__ Buffers<typename S::T> buffers,
    const __grid_constant__ Args args,
    Options options) {
  extern __shared__ uint4 memory[];
  if (kBits != kAnyOptions) {
    options = {kBits, kBits, true, true, false, options.k_size, options.v_size, kHasQv};
  }
  if (kFull) {
    options.k_size = options.v_size = kFullSize<S>;
  }
  attend_thread<S>(buffers, args, options, blockIdx, threadIdx.x, memory);
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    merge_spans(const __grid_constant__ Buffers<T> buffers, const __grid_constant__ Args args) {
  extern __shared__ uint4 memory[];
  merge_thread<T>(buffers, args, blockIdx, threadIdx.x, reinterpret_cast<Partial*>(memory));
}

// Each instance takes seconds to compile. So only heads of 64 and 128 features have full ones, in
// the shapes where that saves time, and quantized pools have their own only for a few queries.
template <typename S>
const void* choose_instance(const Options& o) {
  if constexpr (S::T::kWidth == 8) {
    const bool usual = o.k_bits == o.v_bits && o.k_is_whole && o.v_is_whole && !o.capped;
    if constexpr (S::kFeatures == 16) {
      if (usual && o.k_bits == 0 && o.has_qv) {
        return host_symbol(attend<S, 0, false, true>);
      }
    }
    [[maybe_unused]] const bool full =
        usual && o.k_size == kFullSize<S> && o.v_size == kFullSize<S>;
    if constexpr (S::kFeatures <= 4 && S::kFragments <= 2) {
      if (full && o.k_bits != 0) {
        return o.k_bits == 4 ? host_symbol(attend<S, 4, true>) : host_symbol(attend<S, 8, true>);
      }
    }
    if constexpr (S::kFetchesAhead) {
      if (full && o.k_bits == 0) {
        return host_symbol(attend<S, 0, true>);
      }
    }
    if (usual && o.k_bits == 0 && !o.has_qv) {
      return host_symbol(attend<S, 0, false>);
    }
  }
  return host_symbol(attend<S, kAnyOptions, false>);
}

template <uint32_t kFeatures, uint32_t kColumns, uint32_t kRegisters>
const void* choose_attend(ElementType type, const void* constants) {
  return with_element_type(type, [&](auto element) -> const void* {
    using T = decltype(element);
    if constexpr (T::kWidth == 8 ? kColumns > kDirectColumns : kRegisters == 128) {
      return choose_instance<Shape<T, kFeatures, kColumns>>(
          *static_cast<const Options*>(constants));
    } else {
      // The plan keeps float32 to the shapes for any GPU, and the direct shapes to float32.
      return nullptr;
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
