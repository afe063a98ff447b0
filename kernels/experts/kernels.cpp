// The CPU entry points of the experts, compiled once for each instruction set.
#include "kernels/common/entry.h"
#include "kernels/experts/cpu.h"

namespace mlx_fused::experts {
namespace {

enum Kernel { kUp, kDown, kLinear };

template <Kernel kKernel>
void run(const CpuTask& task, uint32_t begin, uint32_t end) {
  with_element_type(task.type, [&](auto element) {
    using T = decltype(element);
    const auto& args = *static_cast<const Args*>(task.args);
    constexpr auto kBody = kKernel == kUp ? up<T> : kKernel == kDown ? down<T> : linear<T>;
    kBody(read<Buffers<T>>(task.buffers), args, begin, end);
  });
}

}  // namespace

extern constexpr CpuEntry MLX_FUSED_CPU_ENTRIES[] = {
    {"experts_up", run<kUp>}, {"experts_down", run<kDown>}, {"linear", run<kLinear>}, {}};

}  // namespace mlx_fused::experts
