#include "csrc/backend/metal_shaders.h"

#include <algorithm>
#include <atomic>

#include "csrc/backend/metallib.h"
#include "mlx_fused_shaders.h"  // Generated: kShaderSources and kInterfaceKernel.

namespace mlx_fused {
namespace {

constexpr const char* kMend =
    " To mend it, run this in the source folder: pip install --force-reinstall --no-deps "
    "--no-cache-dir .";

mx::metal::Device& gpu() { return mx::metal::device(mx::Device::gpu); }

MTL::Library* load(const std::string& path, const std::string& op, const char* mend) {
  const auto failure = [&](const std::string& why) {
    return std::runtime_error(op + " Cannot load the shaders in " + path + ": " + why + "." + mend);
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

}  // namespace

std::string MetalShaders::describe() {
  const std::lock_guard lock(mutex_);
  for (const auto& source : kShaderSources) {
    library(source.family);
  }
  return path_.empty() ? "compiled at first use from embedded source" : path_;
}

void MetalShaders::replace(const std::string& path) {
  const std::lock_guard lock(mutex_);
  library_ = load(path, "[register_library]", "");
  path_ = path;
  pipelines_.clear();
}

MTL::ComputePipelineState* MetalShaders::pipeline(const Launch& launch) {
  Key key = {launch.kernel, launch.type, {}};
  std::ranges::copy(launch.constants, reinterpret_cast<std::byte*>(key.constants.data()));
  uint32_t& bound = key.constants.back();
  for (size_t i = 0; i < launch.bindings.size(); ++i) {
    bound |= uint32_t(launch.bindings[i].array != nullptr) << i;
  }
  bound |= uint32_t(launch.grid.threadgroup_bytes > 0) << 31;

  const std::lock_guard lock(mutex_);
  auto found = pipelines_.find(key);
  if (found == pipelines_.end()) {
    found = pipelines_.emplace(key, make_pipeline(key, launch.family)).first;
  }
  return found->second;
}

size_t MetalShaders::Hash::operator()(const Key& key) const {
  size_t hash = std::hash<std::string_view>()(key.kernel) + size_t(key.type);
  for (uint32_t value : key.constants) {
    hash = hash * 31 + value;
  }
  return hash;
}

MTL::Library* MetalShaders::library(std::string_view family) {
  if (!path_.empty()) {
    return library_ ? library_ : library_ = load(path_, "[mlx_fused]", kMend);
  }
  // Each family is compiled apart, so that a user neither waits for nor depends on the others.
  for (const auto& source : kShaderSources) {
    if (family == source.family) {
      return gpu().get_library(
          std::string(kInterfaceKernel) + source.family, [&] { return std::string(source.text); });
    }
  }
  throw std::runtime_error("[mlx_fused] There is no family named " + std::string(family) + ".");
}

MTL::ComputePipelineState* MetalShaders::make_pipeline(const Key& key, std::string_view family) {
  constexpr const char* kSuffixes[] = {"", "_float32", "_float16", "_bfloat16"};
  const std::string name = std::string(key.kernel) + kSuffixes[size_t(key.type)];
  // MLX caches a pipeline by this text alone.
  std::string unique_name = name;
  mx::metal::MTLFCList constants;
  for (size_t i = 0; i < key.constants.size(); ++i) {
    unique_name += "_" + std::to_string(key.constants[i]);
    constants.emplace_back(&key.constants[i], MTL::DataType::DataTypeUInt, i);
  }
  return gpu().get_kernel(name, library(family), unique_name, constants);
}

}  // namespace mlx_fused
