// The Metal back end: loads the shaders, binds buffers and dispatches.
#include <array>
#include <cstring>
#include <mutex>

#include "csrc/backend/backend.h"
#include "csrc/backend/metallib.h"
#include "mlx/backend/metal/device.h"
#include "mlx_fused_shaders.h"  // Generated: kShaderSource and kInterfaceKernel.

namespace mlx_fused {
namespace {

// No kernel reads this binding index, the last that Metal has.
constexpr int kOrderingIndex = 30;

constexpr const char* kMend =
    " To mend it, run this in the source folder: pip install --force-reinstall --no-deps "
    "--no-cache-dir .";

std::string entry_point(Kernel kernel, Format format) {
  constexpr const char* kKernels[] = {"rope_fused",    "rope_q",   "rope_k",      "rope_v",
                                      "locate_tokens", "silu_mul", "weighted_sum"};
  constexpr const char* kFormats[] = {"_float32", "_float16", "_bfloat16"};
  const std::string name = kKernels[size_t(kernel)];
  return kernel == Kernel::locate_tokens ? name : name + kFormats[size_t(format)];
}

mx::metal::Device& gpu() { return mx::metal::device(mx::Device::gpu); }

class MetalBackend : public Backend {
 public:
  explicit MetalBackend(const char* shaders) : path_(shaders) {}

  const char* name() const override { return "metal"; }
  uint32_t cells() const override { return kCellsOnMetal; }

  std::string describe() override {
    library();
    const std::lock_guard lock(mutex_);
    return path_.empty() ? "compiled at first use from embedded source" : path_;
  }

  void register_library(const std::string& path) override {
    const std::lock_guard lock(mutex_);
    library_ = load(path, "[register_library]", "");
    path_ = path;
  }

  void launch(const Launch& launch, mx::Stream stream) override {
    MTL::ComputePipelineState* pipeline = pipeline_for(launch);
    if (pipeline->maxTotalThreadsPerThreadgroup() < launch.threads) {
      throw std::runtime_error(
          "[mlx_fused] This GPU cannot run " + std::to_string(launch.threads) + " threads of " +
          entry_point(launch.kernel, launch.format) + " in one threadgroup.");
    }

    auto& encoder = mx::metal::get_command_encoder(stream);
    encoder.set_compute_pipeline_state(pipeline);
    const int count = int(launch.bindings.size());
    for (int i = 0; i < count; ++i) {
      const auto [x, written] = launch.bindings[i];
      if (x && written) {
        encoder.set_output_array(const_cast<mx::array&>(*x), i);
      } else {
        encoder.set_input_array(x ? *x : placeholder(), i);
      }
    }
    for (const mx::array& x : launch.after) {
      if (x.size() > 0) {
        encoder.set_input_array(x, kOrderingIndex);
      }
    }
    encoder.set_bytes(launch.args.data(), int(launch.args.size()), count);
    encoder.dispatch_threadgroups(
        MTL::Size(launch.threadgroups, 1, 1), MTL::Size(launch.threads, 1, 1));
  }

 private:
  // Metal wants a buffer at every index that a kernel declares, even one that it will not touch.
  static const mx::array& placeholder() {
    static const mx::array& zeros = *new mx::array({0u, 0u, 0u, 0u});
    return zeros;
  }

  MTL::ComputePipelineState* pipeline_for(const Launch& launch) {
    std::array<uint32_t, sizeof(Options) / sizeof(uint32_t)> values;
    std::memcpy(values.data(), &launch.options, sizeof(Options));
    const std::string name = entry_point(launch.kernel, launch.format);
    // MLX caches a pipeline by this key alone.
    std::string key = name;
    mx::metal::MTLFCList constants;
    constants.reserve(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      key.append("_").append(std::to_string(values[i]));
      constants.emplace_back(&values[i], MTL::DataType::DataTypeUInt, i);
    }
    return gpu().get_kernel(name, library(), key, constants);
  }

  // Loaded at first use, so that the package imports on a Mac whose GPU is out of reach.
  MTL::Library* library() {
    const std::lock_guard lock(mutex_);
    if (!library_) {
      library_ = path_.empty()
          ? gpu().get_library(kInterfaceKernel, [] { return std::string(kShaderSource); })
          : load(path_, "[mlx_fused]", kMend);
    }
    return library_;
  }

  static MTL::Library* load(const std::string& path, const std::string& op, const char* mend) {
    const auto failure = [&](const std::string& why) {
      return std::runtime_error(
          op + " Cannot load the shaders in " + path + ": " + why + "." + mend);
    };
    if (const std::string fault = metallib_fault(path); !fault.empty()) {
      throw failure(fault);
    }
    // MLX caches a library by name alone, and the file may have changed since it was last loaded.
    static std::atomic<int> loads = 0;
    const std::string name = "mlx_fused:" + std::to_string(++loads) + ":" + path;
    mx::metal::Device& device = gpu();
    MTL::Library* library = nullptr;
    try {
      library = device.get_library(name, path);
    } catch (const std::exception& error) {
      throw failure(std::string("Metal rejected the file (") + error.what() + ")");
    }
    try {
      device.get_kernel(kInterfaceKernel, library);
    } catch (const std::exception& error) {
      throw failure(
          std::string("they were not built for this version of mlx-fused (") + error.what() + ")");
    }
    return library;
  }

  std::mutex mutex_;
  std::string path_;
  MTL::Library* library_ = nullptr;
};

}  // namespace

Backend* create_metal_backend(const char* shaders) { return new MetalBackend(shaders); }

}  // namespace mlx_fused
