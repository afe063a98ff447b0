// The CPU entry points of the epilogue, compiled once for each instruction set.
#include "kernels/common/entry.h"
#include "kernels/moe/cpu.h"

namespace mlx_fused::moe {
namespace {

// A unit is one chunk of one row.
void run_silu_mul(const CpuTask& task, uint32_t begin, uint32_t end) {
  with_element_type(task.type, [&](auto element) {
    const auto buffers = read<SiluBuffers<decltype(element)>>(task.buffers);
    silu_mul(buffers, *static_cast<const SiluArgs*>(task.args), begin, end);
  });
}

// A unit is a token.
void run_weighted_sum(const CpuTask& task, uint32_t begin, uint32_t end) {
  with_element_type(task.type, [&](auto element) {
    const auto buffers = read<SumBuffers<decltype(element)>>(task.buffers);
    const auto& args = *static_cast<const SumArgs*>(task.args);
    weighted_sum(buffers, args, read<Options>(task.constants), begin, end);
  });
}

}  // namespace

extern constexpr CpuEntry MLX_FUSED_CPU_ENTRIES[] = {
    {"silu_mul", run_silu_mul}, {"weighted_sum", run_weighted_sum}, {}};

}  // namespace mlx_fused::moe
