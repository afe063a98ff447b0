#include "csrc/backend/backend.h"

#include <dlfcn.h>

#include <atomic>

namespace mlx_fused {
namespace {

std::atomic<Backend*> cpu_stand_in = nullptr;
std::atomic<Backend*> gpu = nullptr;
std::string why_no_gpu = "[mlx_fused] No GPU back end is loaded.";

}  // namespace

Backend& backend_for(mx::Device device) {
  if (device.type == mx::Device::cpu) {
    Backend* stand_in = cpu_stand_in;
    return stand_in ? *stand_in : cpu_backend();
  }
  Backend* backend = gpu;
  if (!backend) {
    throw std::runtime_error(why_no_gpu);
  }
  return *backend;
}

void set_backend(mx::Device::DeviceType device, Backend* backend, std::string why_not) {
  if (device == mx::Device::cpu) {
    cpu_stand_in = backend;
  } else {
    why_no_gpu = std::move(why_not);
    gpu = backend;
  }
}

Backend* load_backend(const std::string& library, const std::string& setting, Backend* inner) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* create = handle ? dlsym(handle, "mlx_fused_create_backend") : nullptr;
  if (!create) {
    throw std::runtime_error(dlerror());
  }
  return reinterpret_cast<CreateBackend*>(create)(setting.c_str(), inner);
}

}  // namespace mlx_fused
