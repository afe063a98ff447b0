// What a primitive needs from the CPU, Metal or CUDA: memory, addresses and a way to launch.
#pragma once

#include <string>

#include "csrc/backend/launch.h"
#include "mlx/stream.h"

namespace mlx_fused {

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const char* name() const = 0;

  // Where the kernels came from, for a report. Loads them, and throws if that fails.
  virtual std::string describe() = 0;

  // The most threadgroup memory that a launch may have. Zero if it has no threadgroups, and so
  // takes a launch's Work and not its Grid.
  virtual uint32_t max_threadgroup_bytes() const { return 0; }

  // The 32-bit registers that a GPU thread can have. By default, as many as on an M1.
  virtual uint32_t max_registers() const { return 128; }

  // Whether it has units of its own for products of 16-bit matrices. Up to the M4, Apple's GPUs
  // run those on their ordinary ALUs.
  virtual bool has_matrix_units() const { return false; }

  // About how many cores the device has. The plans size their work by this. The CPU gives the
  // most that it uses, so that its results do not depend on how many there are.
  virtual uint32_t cores() const { return 16; }

  virtual void allocate(mx::array& out, mx::Stream) {
    out.set_data(mx::allocator::malloc(out.nbytes()));
  }

  // Keeps an array's memory until the kernels that the current primitive launches have finished.
  // Never for one that they bind: on Metal, MLX stops ordering other command buffers by it.
  virtual void hold(const mx::array& x, mx::Stream stream) = 0;

  // An array of numbers that the host has just worked out, and that only kernels will read.
  virtual mx::array upload(std::span<const int32_t> numbers, mx::Stream) {
    return mx::array(numbers.begin(), {int(numbers.size())});
  }

  // The address of the first element of an array that is not empty, for alignment and overlap.
  virtual uintptr_t address(const mx::array& x) const {
    return reinterpret_cast<uintptr_t>(x.data<char>());
  }

  // Queues a kernel on the stream, without waiting. Throws if there is no kernel of that name.
  virtual void launch(const Launch& launch, mx::Stream stream) = 0;

  virtual void register_library(const std::string& path) {
    throw std::runtime_error(
        "[register_library] Only Metal loads shader libraries, but the back end here is " +
        std::string(name()) + ", so it cannot load " + path + ".");
  }
};

// A back end in a library of its own exports one of these as mlx_fused_create_backend. The tests
// and the benchmarks have some that stand in front of another, `inner`. For all others it is null.
using CreateBackend = Backend*(const char* setting, Backend* inner);

Backend& cpu_backend();

// `shaders` is the package's own .metallib, or empty if it has none.
Backend* create_metal_backend(const char* shaders);

// The back end of a stream's device. Throws, with the reason, if it has none.
Backend& backend_for(mx::Device device);

// A null back end leaves the CPU to its own, and a GPU with none, for the reason given.
void set_backend(mx::Device::DeviceType device, Backend* backend, std::string why_not = "");

Backend* load_backend(const std::string& library, const std::string& setting, Backend* inner);

}  // namespace mlx_fused
