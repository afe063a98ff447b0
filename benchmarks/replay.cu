// Times the CUDA kernels alone. A back end wraps the real one and notes each launch; the launches
// are then replayed in a chain as one CUDA graph, which is how the peers are timed.
#include <cuda.h>

#include <algorithm>
#include <array>
#include <vector>

#include "csrc/backend/backend.h"

namespace mlx_fused {

extern "C" CUfunction mlx_fused_cuda_function(const Launch& launch);

namespace {

constexpr int kReplays = 21;

struct Noted {
  CUfunction function;
  Grid grid;
  std::array<uintptr_t, kMaxBindings> buffers;
  std::vector<std::byte> args;
  std::vector<std::byte> constants;
};

Backend* real;
std::vector<Noted> noted;
std::vector<mx::array> held;  // Scratch memory has to last until the replay.

class Recorder : public Backend {
 public:
  const char* name() const override { return real->name(); }
  uint32_t max_threadgroup_bytes() const override { return real->max_threadgroup_bytes(); }
  uint32_t max_registers() const override { return real->max_registers(); }
  bool has_matrix_units() const override { return real->has_matrix_units(); }
  uint32_t cores() const override { return real->cores(); }
  std::string describe() override { return real->describe(); }
  void allocate(mx::array& out, mx::Stream stream) override { real->allocate(out, stream); }
  void hold(const mx::array& x, mx::Stream) override { held.push_back(x); }
  uintptr_t address(const mx::array& x) const override { return real->address(x); }

  void launch(const Launch& launch, mx::Stream stream) override {
    Noted& note = noted.emplace_back();
    note.function = mlx_fused_cuda_function(launch);
    note.grid = launch.grid;
    for (size_t i = 0; i < launch.bindings.size(); ++i) {
      note.buffers[i] = launch.bindings[i].array ? address(*launch.bindings[i].array) : 0;
    }
    note.args.assign(launch.args.begin(), launch.args.end());
    note.constants.assign(launch.constants.begin(), launch.constants.end());
    real->launch(launch, stream);
  }
};

__global__ void nothing() {}

}  // namespace

extern "C" Backend* mlx_fused_create_backend(const char*, Backend* inner) {
  real = inner;
  return new Recorder;
}

// The median microseconds for all launches since the last call, or for as many empty kernels.
// Their arrays have to be alive still. Negative if CUDA reported an error.
extern "C" double replay(bool empty) {
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
  bool failed = false;
  for (Noted& n : noted) {
    void* parameters[] = {n.buffers.data(), n.args.data(), n.constants.data()};
    if (empty) {
      nothing<<<1, 1, 0, stream>>>();
    } else {
      const auto [groups, threads, bytes] = n.grid;
      failed |= cuLaunchKernel(
                    n.function, groups.x, groups.y, groups.z, threads.x, threads.y, threads.z,
                    bytes, stream, parameters, nullptr) != CUDA_SUCCESS;
    }
  }
  noted.clear();
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&executable, graph);

  cudaEvent_t start, end;
  cudaEventCreate(&start);
  cudaEventCreate(&end);
  std::array<float, kReplays> milliseconds;
  for (float& time : milliseconds) {
    cudaEventRecord(start, stream);
    cudaGraphLaunch(executable, stream);
    cudaEventRecord(end, stream);
    cudaEventSynchronize(end);
    cudaEventElapsedTime(&time, start, end);
  }
  cudaEventDestroy(start);
  cudaEventDestroy(end);
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(stream);
  held.clear();
  std::sort(milliseconds.begin(), milliseconds.end());
  return cudaGetLastError() == cudaSuccess && !failed ? 1e3 * milliseconds[kReplays / 2] : -1;
}

}  // namespace mlx_fused
