// The Metal library that is in use, and the pipelines that have been made from it.
#pragma once

#include <array>
#include <mutex>
#include <string>
#include <unordered_map>

#include "csrc/backend/launch.h"
#include "mlx/backend/metal/device.h"

namespace mlx_fused {

class MetalShaders {
 public:
  // `path` is a .metallib, or empty for the embedded source. Neither is loaded before its first
  // use, so that the package imports on a Mac whose GPU is out of reach.
  explicit MetalShaders(std::string path) : path_(std::move(path)) {}

  // Loads the shaders, and says where they came from.
  std::string describe();

  // If the file does not load, this throws and nothing changes.
  void replace(const std::string& path);

  // The launch's kernel, specialised for its constants and for the buffers that it has.
  MTL::ComputePipelineState* pipeline(const Launch& launch);

 private:
  struct Key {
    std::string_view kernel;
    ElementType type;
    // As kernels/common/entry.metal has them: the launch's own, and then a bit for each buffer.
    std::array<uint32_t, kMaxConstants + 1> constants;

    bool operator==(const Key&) const = default;
  };

  struct Hash {
    size_t operator()(const Key& key) const;
  };

  // The caller of these two holds the mutex.
  MTL::Library* library(std::string_view family);
  MTL::ComputePipelineState* make_pipeline(const Key& key, std::string_view family);

  std::mutex mutex_;
  std::string path_;
  MTL::Library* library_ = nullptr;                                      // Of the .metallib.
  std::unordered_map<Key, MTL::ComputePipelineState*, Hash> pipelines_;  // MLX owns them.
};

}  // namespace mlx_fused
