// Times the CUDA kernels alone. A back end wraps the real one and notes each launch; the launches
// are then replayed in a chain as one CUDA graph, which is how the peers are timed.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <vector>

#include "csrc/backend/backend.h"
#include "kernels/gpu/kernels_cuda.h"

namespace mlx_fused {
namespace {

constexpr int kReplays = 21;

struct Noted {
  const void* function;
  uint32_t threadgroups;
  uint32_t threads;
  std::array<uintptr_t, kMaxBindings> buffers;
  std::vector<std::byte> args;
  Options options;
  Kernel kernel;
};

Backend* real;
std::vector<Noted> noted;

class Recorder : public Backend {
 public:
  const char* name() const override { return real->name(); }
  uint32_t cells() const override { return real->cells(); }
  std::string describe() override { return real->describe(); }
  void allocate(mx::array& out, mx::Stream stream) override { real->allocate(out, stream); }
  uintptr_t address(const mx::array& x) const override { return real->address(x); }

  void launch(const Launch& launch, mx::Stream stream) override {
    Noted& note = noted.emplace_back();
    note.function = find_cuda_kernel(launch.kernel, launch.format, launch.options);
    note.threadgroups = launch.threadgroups;
    note.threads = launch.threads;
    for (size_t i = 0; i < launch.bindings.size(); ++i) {
      note.buffers[i] = launch.bindings[i].array ? address(*launch.bindings[i].array) : 0;
    }
    note.args.assign(launch.args.begin(), launch.args.end());
    note.options = launch.options;
    note.kernel = launch.kernel;
    real->launch(launch, stream);
  }
};

__global__ void nothing() {}

}  // namespace

extern "C" Backend* mlx_fused_create_backend(const char* real_library) {
  void* create = dlsym(dlopen(real_library, RTLD_NOW), "mlx_fused_create_backend");
  real = reinterpret_cast<CreateBackend*>(create)("");
  return new Recorder;
}

// The median microseconds for all launches since the last call, or for as many empty kernels.
// Their arrays have to be alive still. Negative if CUDA reported an error.
extern "C" double replay(bool empty) {
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
  for (Noted& n : noted) {
    void* parameters[] = {n.buffers.data(), n.args.data(), &n.options, &n.kernel};
    if (empty) {
      nothing<<<1, 1, 0, stream>>>();
    } else {
      cudaLaunchKernel(n.function, n.threadgroups, n.threads, parameters, 0, stream);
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
  std::sort(milliseconds.begin(), milliseconds.end());
  return cudaGetLastError() == cudaSuccess ? 1e3 * milliseconds[kReplays / 2] : -1;
}

}  // namespace mlx_fused
