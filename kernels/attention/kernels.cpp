// The CPU entry points of paged_attention, compiled once for each instruction set.
#include "kernels/attention/cpu.h"
#include "kernels/common/entry.h"

namespace mlx_fused::attention {
namespace {

void run_attend(const CpuTask& task, uint32_t begin, uint32_t end) {
  with_element_type(task.type, [&](auto element) {
    const auto buffers = read<Buffers<decltype(element)>>(task.buffers);
    attend(
        buffers, *static_cast<const Args*>(task.args), read<Options>(task.constants), begin, end);
  });
}

void run_merge(const CpuTask& task, uint32_t begin, uint32_t end) {
  with_element_type(task.type, [&](auto element) {
    const auto buffers = read<Buffers<decltype(element)>>(task.buffers);
    merge_spans(buffers, *static_cast<const Args*>(task.args), begin, end);
  });
}

}  // namespace

extern constexpr CpuEntry MLX_FUSED_CPU_ENTRIES[] = {
    {"attend", run_attend}, {"merge_spans", run_merge}, {}};

}  // namespace mlx_fused::attention
