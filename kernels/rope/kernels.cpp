// The CPU entry points of the RoPE family, compiled once for each instruction set. A unit is a
// token.
#include "kernels/common/entry.h"
#include "kernels/rope/cpu.h"

namespace mlx_fused::rope {
namespace {

void run_rope(const CpuTask& task, uint32_t begin, uint32_t end) {
  with_element_type(task.type, [&](auto element) {
    const auto buffers = read<RopeBuffers<decltype(element)>>(task.buffers);
    const auto& args = *static_cast<const RopeArgs*>(task.args);
    rotate_tokens(buffers, args, read<Options>(task.constants), begin, end);
  });
}

void run_locate_tokens(const CpuTask& task, uint32_t begin, uint32_t end) {
  const auto buffers = read<LocateBuffers>(task.buffers);
  for (uint32_t token = begin; token < end; ++token) {
    locate_token(buffers, *static_cast<const LocateArgs*>(task.args), token);
  }
}

}  // namespace

extern constexpr CpuEntry MLX_FUSED_CPU_ENTRIES[] = {
    {"rope", run_rope}, {"locate_tokens", run_locate_tokens}, {}};

}  // namespace mlx_fused::rope
