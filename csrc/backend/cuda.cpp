// The CUDA back end. It is a library of its own, because it needs symbols that only MLX's CUDA
// build has, and the rest of the package has to load beside the CPU build too.
#include "csrc/mlx_compat/cuda.h"

#include <array>
#include <map>

#include "csrc/backend/backend.h"
#include "csrc/backend/entries.h"
#include "csrc/mlx_compat/buffers.h"
#include "csrc/mlx_compat/graph.h"

namespace mlx_fused {
namespace {

constexpr const CudaEntry* kTables[] = MF_TABLES(cuda_entries);

// MLX links a CUDA runtime of its own, which does not know this library's host symbols.
CUfunction load_function(const void* symbol) {
  cudaFunction_t function = nullptr;
  const cudaError_t error = cudaGetFuncBySymbol(&function, symbol);
  if (error != cudaSuccess) {
    throw std::runtime_error(
        std::string("[mlx_fused] A CUDA kernel failed to load: ") + cudaGetErrorString(error) +
        ". If the package was built for another GPU, install it again on this machine, with "
        "pip's --force-reinstall --no-cache-dir.");
  }
  return function;
}

const void* symbol_of(const Launch& launch) {
  return find_entry(kTables, launch.kernel).choose(launch.type, launch.constants.data());
}

// Asking CUDA each time would take several percent of a small call. MLX has made `device` current.
CUfunction function_of(const Launch& launch, int device) {
  thread_local std::map<std::pair<const void*, int>, CUfunction> known;
  const void* symbol = symbol_of(launch);
  CUfunction& function = known[{symbol, device}];
  if (!function) {
    function = load_function(symbol);
  }
  return function;
}

dim3 as_dim3(Size size) { return {size.x, size.y, size.z}; }

// An array that the host fills is managed memory. Its page would then move to the host and back in
// every step, with whatever else lies in it.
class Upload : public mx::UnaryPrimitive {
 public:
  Upload(mx::Stream stream, std::span<const int32_t> numbers)
      : UnaryPrimitive(stream), numbers_(numbers.begin(), numbers.end()) {}

  DEFINE_NAME(Upload)

  void eval_cpu(const Arrays&, mx::array&) override {
    throw std::logic_error("[mlx_fused] An upload needs a GPU stream.");
  }

  // The copy goes ahead of the graph that MLX is still building, in which nothing uses the buffer.
  // CUDA has taken the numbers by the time it returns.
  void eval_gpu(const Arrays&, mx::array& out) override {
    allocate_device_memory(out, stream());
    const cudaError_t error = cudaMemcpyAsync(
        mx::gpu_ptr<void>(out), numbers_.data(), out.nbytes(), cudaMemcpyHostToDevice,
        mx::cu::get_command_encoder(stream()).stream());
    if (error != cudaSuccess) {
      throw std::runtime_error(
          std::string("[mlx_fused] A copy to the GPU failed: ") + cudaGetErrorString(error));
    }
  }

 private:
  std::vector<int32_t> numbers_;
};

class CudaBackend : public Backend {
 public:
  const char* name() const override { return "cuda"; }

  // What every GPU gives a kernel that does not ask for more.
  uint32_t max_threadgroup_bytes() const override { return 48 << 10; }

  uint32_t max_registers() const override { return 255; }
  bool has_matrix_units() const override { return true; }

  uint32_t cores() const override {
    static const int count = [] {
      int count = 0;
      cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0);
      return std::max(count, 1);
    }();
    return uint32_t(count);
  }

  std::string describe() override {
    const uint32_t constants[kMaxConstants] = {};
    load_function(kTables[0][0].choose(ElementType::float32, constants));
    return "compiled with CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
        std::to_string(CUDART_VERSION % 1000 / 10);
  }

  void allocate(mx::array& out, mx::Stream stream) override { allocate_device_memory(out, stream); }

  void hold(const mx::array& x, mx::Stream stream) override {
    mx::cu::get_command_encoder(stream).add_temporary(x);
  }

  mx::array upload(std::span<const int32_t> numbers, mx::Stream stream) override {
    if (numbers.size_bytes() <= kTinyBytes) {
      return Backend::upload(numbers, stream);
    }
    mx::array x({int(numbers.size())}, mx::int32, std::make_shared<Upload>(stream, numbers), {});
    give_empty_buffer(x);
    return x;
  }

  uintptr_t address(const mx::array& x) const override {
    return reinterpret_cast<uintptr_t>(mx::gpu_ptr<void>(x));
  }

  void launch(const Launch& launch, mx::Stream stream) override {
    auto&& encoder = mlx_fused::get_command_encoder(stream);
    const CUfunction function = function_of(launch, stream.device.index);
    std::array<void*, kMaxBindings> buffers = {};
    for (size_t i = 0; i < launch.bindings.size(); ++i) {
      if (const mx::array* x = launch.bindings[i].array) {
        buffers[i] = mx::gpu_ptr<void>(*x);
        declare(encoder, *x, launch.bindings[i].written);
      }
    }
    for (const mx::array& x : launch.after) {
      declare(encoder, x, false);
    }
    void* parameters[] = {
        buffers.data(), const_cast<std::byte*>(launch.args.data()),
        const_cast<std::byte*>(launch.constants.data())};
    const Grid& grid = launch.grid;
    encoder.add_kernel_node_raw(
        function, as_dim3(grid.threadgroups), as_dim3(grid.threads), {}, grid.threadgroup_bytes,
        parameters);
  }
};

}  // namespace

extern "C" [[gnu::visibility("default")]] Backend* mlx_fused_create_backend(const char*, Backend*) {
  return new CudaBackend;
}

// For benchmarks/replay.cu, which launches the kernels itself.
extern "C" [[gnu::visibility("default")]] CUfunction mlx_fused_cuda_function(const Launch& launch) {
  return load_function(symbol_of(launch));
}

}  // namespace mlx_fused
