// The CPU entry point of one instruction set. The build names it with MLX_FUSED_CPU_ENTRY.
#include "kernels/cpu/kernels.h"

#include "kernels/cpu/moe.h"
#include "kernels/cpu/rope.h"

namespace mlx_fused::cpu {
namespace {

template <typename T>
void run(const Task& task, uint32_t begin, uint32_t end) {
  switch (task.kernel) {
    case Kernel::locate_tokens: {
      const auto buffers = read<LocateBuffers>(task.buffers);
      for (uint32_t token = begin; token < end; ++token) {
        locate_token(buffers, *static_cast<const LocateArgs*>(task.args), token);
      }
      return;
    }
    case Kernel::silu_mul: {
      const auto& args = *static_cast<const SiluArgs*>(task.args);
      return silu_mul(read<SiluBuffers<T>>(task.buffers), args, begin, end);
    }
    case Kernel::weighted_sum: {
      const auto& args = *static_cast<const SumArgs*>(task.args);
      return weighted_sum(read<SumBuffers<T>>(task.buffers), args, task.options, begin, end);
    }
    default: {
      const auto& args = *static_cast<const RopeArgs*>(task.args);
      return rope(read<RopeBuffers<T>>(task.buffers), args, task.options, begin, end);
    }
  }
}

}  // namespace

void MLX_FUSED_CPU_ENTRY(const Task& task, uint32_t begin, uint32_t end) {
  switch (task.format) {
    case Format::float32:
      return run<Float32>(task, begin, end);
    case Format::float16:
      return run<Float16>(task, begin, end);
    case Format::bfloat16:
      return run<BFloat16>(task, begin, end);
  }
}

}  // namespace mlx_fused::cpu
