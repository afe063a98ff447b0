// Lets the real Metal back end, built against the mock, stand in for the CPU's.
#include "csrc/backend/backend.h"

#include <memory>
#include <mutex>

#include "kernels/common/args.h"
#include "mlx/backend/metal/device.h"

namespace mlx_fused {
namespace {

std::mutex one_dispatch_at_a_time;

class EmulatedMetal : public Backend {
 public:
  explicit EmulatedMetal(const char* shaders) : metal_(create_metal_backend(shaders)) {}

  const char* name() const override { return "emulated metal"; }
  uint32_t max_threadgroup_bytes() const override { return metal_->max_threadgroup_bytes(); }
  uint32_t cores() const override { return metal_->cores(); }
  std::string describe() override { return metal_->describe(); }
  void register_library(const std::string& path) override { metal_->register_library(path); }

  // NaN, so that a recycled buffer cannot pass for a result, nor for written scratch memory.
  void allocate(mx::array& out, mx::Stream stream) override {
    metal_->allocate(out, stream);
    if (out.size() > 0) {
      std::memset(out.data<char>(), 0xff, out.nbytes());
    }
  }

  void hold(const mx::array& x, mx::Stream stream) override { metal_->hold(x, stream); }

  // As if the buffer were aligned, which the mock's copy of it is.
  uintptr_t address(const mx::array& x) const override {
    const uintptr_t address = metal_->address(x);
    return emulator::is_copied(x) ? address - (address - x.offset()) % kChunkBytes : address;
  }

  // The mock runs a kernel at once, so the CPU stream has to deliver its inputs first.
  void launch(const Launch& launch, mx::Stream stream) override {
    mx::synchronize(stream);
    const std::lock_guard lock(one_dispatch_at_a_time);
    metal_->launch(launch, stream);
  }

 private:
  std::unique_ptr<Backend> metal_;
};

}  // namespace
}  // namespace mlx_fused

extern "C" mlx_fused::Backend* mlx_fused_create_backend(const char* shaders, mlx_fused::Backend*) {
  return new mlx_fused::EmulatedMetal(shaders);
}

// The dispatches since the last call.
extern "C" const char* emulator_take_log() {
  static std::string taken;
  taken = emulator::log.str();
  emulator::log.str("");
  return taken.c_str();
}
