// The CPU entry point of the router, compiled once for each instruction set.
#include "kernels/common/entry.h"
#include "kernels/router/cpu.h"

namespace mlx_fused::router {
namespace {

// A unit is a token.
void run_route(const CpuTask& task, uint32_t begin, uint32_t end) {
  route(read<Buffers>(task.buffers), *static_cast<const Args*>(task.args), begin, end);
}

}  // namespace

extern constexpr CpuEntry MLX_FUSED_CPU_ENTRIES[] = {{"route", run_route}, {}};

}  // namespace mlx_fused::router
