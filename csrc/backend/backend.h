// What a primitive needs from the CPU, Metal or CUDA: memory, addresses and a way to launch.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string>

#include "kernels/args.h"
#include "mlx/array.h"
#include "mlx/stream.h"

namespace mlx_fused {

namespace mx = mlx::core;

constexpr size_t kMaxBindings = 17;

struct Binding {
  const mx::array* array = nullptr;  // Null if the kernel will not touch this buffer.
  bool written = false;
};

struct Launch {
  Kernel kernel;
  Format format;
  Options options;
  std::span<const std::byte> args;
  std::span<const Binding> bindings;
  std::span<const mx::array> after;  // Not read, but their kernels have to finish first.

  // The grid of a GPU.
  uint32_t threadgroups;
  uint32_t threads;

  // What the CPU divides among its threads, and the bytes that all of it moves.
  uint32_t units;
  size_t bytes;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const char* name() const = 0;

  // Where the kernels came from, for a report. Loads them, and throws if that fails.
  virtual std::string describe() = 0;

  // The cells of threadgroup memory that its RoPE kernels declare. Zero if it has no threadgroups.
  virtual uint32_t cells() const { return 0; }

  virtual void allocate(mx::array& out, mx::Stream) {
    out.set_data(mx::allocator::malloc(out.nbytes()));
  }

  // The address of the first element of an array that is not empty, for alignment and overlap.
  virtual uintptr_t address(const mx::array& x) const {
    return reinterpret_cast<uintptr_t>(x.data<char>());
  }

  // Queues a kernel on the stream, without waiting.
  virtual void launch(const Launch& launch, mx::Stream stream) = 0;

  virtual void register_library(const std::string& path) {
    throw std::runtime_error(
        "[register_library] Only Metal loads shader libraries, but the back end here is " +
        std::string(name()) + ", so it cannot load " + path + ".");
  }
};

// Makes a GPU back end. `shaders` is the package's own .metallib, or empty if it has none.
// A back end in a library of its own exports one of these as mlx_fused_create_backend.
using CreateBackend = Backend*(const char* shaders);

Backend& cpu_backend();
Backend* create_metal_backend(const char* shaders);

// The back end of a stream's device. Throws, with the reason, if it has none.
Backend& backend_for(mx::Device device);

// A null back end leaves the CPU to its own, and a GPU with none, for the reason given.
void set_backend(mx::Device::DeviceType device, Backend* backend, std::string why_not = "");

Backend* load_backend(const std::string& library, const std::string& shaders);

// Choices that tests and benchmarks can force. They are read when an op is evaluated.
struct Tuning {
  std::atomic<bool> split = false;
  std::atomic<uint32_t> heads_per_thread = 0;  // Zero leaves it to the plan.
};

Tuning& tuning();

}  // namespace mlx_fused
