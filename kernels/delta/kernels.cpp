// The CPU entry point of the gated delta step, compiled once for each instruction set.
#include "kernels/common/entry.h"
#include "kernels/delta/cpu.h"

namespace mlx_fused::delta {
namespace {

void run_step(const CpuTask& task, uint32_t begin, uint32_t end) {
  with_element_type(task.type, [&](auto element) {
    const auto buffers = read<Buffers<decltype(element)>>(task.buffers);
    step(buffers, *static_cast<const Args*>(task.args), read<Options>(task.constants), begin, end);
  });
}

}  // namespace

extern constexpr CpuEntry MLX_FUSED_CPU_ENTRIES[] = {{"gated_delta", run_step}, {}};

}  // namespace mlx_fused::delta
