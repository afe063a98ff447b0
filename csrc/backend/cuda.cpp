// The CUDA back end. It is a library of its own, because it needs symbols that only MLX's CUDA
// build has, and the rest of the package has to load beside the CPU build too.
#include <array>

#include "csrc/backend/backend.h"
#include "kernels/gpu/kernels_cuda.h"
#include "mlx/backend/cuda/device.h"
#include "mlx/primitives.h"

namespace mlx_fused {
namespace {

// MLX links a CUDA runtime of its own, which does not know this library's host symbols.
CUfunction function_of(const void* symbol) {
  cudaFunction_t function = nullptr;
  if (const cudaError_t error = cudaGetFuncBySymbol(&function, symbol); error != cudaSuccess) {
    throw std::runtime_error(
        std::string("[mlx_fused] A CUDA kernel failed to load: ") + cudaGetErrorString(error) +
        ". If the package was built for another GPU, install it again on this machine, with "
        "pip's --force-reinstall --no-cache-dir.");
  }
  return function;
}

class CudaBackend : public Backend {
 public:
  CudaBackend() {
    nothing_[0].set_data(mx::allocator::malloc(0), 0, {1}, mx::array::Flags{false, false, false});
  }

  const char* name() const override { return "cuda"; }
  uint32_t cells() const override { return kCellsOnCuda; }

  std::string describe() override {
    function_of(find_cuda_kernel(Kernel::locate_tokens, Format::float32, {}));
    return "compiled with CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
        std::to_string(CUDART_VERSION % 1000 / 10);
  }

  // allocator::malloc gives managed memory, and MLX does not export its allocator of device memory.
  // A unary primitive calls it for `out`, and then launches nothing if its input is empty.
  void allocate(mx::array& out, mx::Stream stream) override {
    mx::Exp(stream).eval_gpu(nothing_, out);
    if (!out.data_shared_ptr() || out.buffer_size() < out.nbytes()) {
      throw std::runtime_error("[mlx_fused] This version of MLX did not allocate an output.");
    }
  }

  uintptr_t address(const mx::array& x) const override {
    return reinterpret_cast<uintptr_t>(mx::gpu_ptr<void>(x));
  }

  void launch(const Launch& launch, mx::Stream stream) override {
    const CUfunction function =
        function_of(find_cuda_kernel(launch.kernel, launch.format, launch.options));
    auto& encoder = mx::cu::get_command_encoder(stream);
    std::array<void*, kMaxBindings> buffers = {};
    for (size_t i = 0; i < launch.bindings.size(); ++i) {
      const auto [x, written] = launch.bindings[i];
      if (!x) {
        continue;
      }
      buffers[i] = mx::gpu_ptr<void>(*x);
      // An output also waits for its last writer. Declaring a pool as an input as well would count
      // its whole size towards the point at which MLX ends a graph.
      if (written) {
        encoder.set_output_array(*x);
      } else {
        encoder.set_input_array(*x);
      }
    }
    for (const mx::array& x : launch.after) {
      encoder.set_input_array(x);
    }
    Options options = launch.options;
    Kernel kernel = launch.kernel;
    void* parameters[] = {
        buffers.data(), const_cast<std::byte*>(launch.args.data()), &options, &kernel};
    encoder.add_kernel_node_raw(function, launch.threadgroups, launch.threads, {}, 0, parameters);
  }

 private:
  // Marked as not contiguous, so that the output is sized by its own shape.
  std::vector<mx::array> nothing_ = {mx::array({0}, mx::float32, nullptr, {})};
};

}  // namespace
}  // namespace mlx_fused

extern "C" [[gnu::visibility("default")]] mlx_fused::Backend* mlx_fused_create_backend(
    const char*) {
  return new mlx_fused::CudaBackend;
}
