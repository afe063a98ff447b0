// Takes the place of MLX's header, so that the real Metal back end drives the emulator.
// It keeps MLX's ways where they can hide a fault: caches by name, and hazards by binding.
#pragma once

#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <sstream>
#include <stdexcept>

#include "mlx/array.h"
#include "mlx/stream.h"
#include "runtime.h"

namespace MTL {

enum DataType { DataTypeUInt, DataTypeBool };

struct Size {
  Size(uint64_t x, uint64_t y, uint64_t z) : width(x), height(y), depth(z) {}
  uint64_t width, height, depth;
};

struct ComputePipelineState {
  size_t maxTotalThreadsPerThreadgroup() const { return 256; }

  std::string origin;
  std::string name;
  std::map<int, std::string> constants;
};

// A stand-in for a .metallib has Metal's header, and then the source.
struct Library {
  std::string origin;
  std::string text;
  std::map<std::string, ComputePipelineState> pipelines;
};

}  // namespace MTL

namespace emulator {
// A line of JSON for each dispatch.
inline std::ostringstream log;

// A very large buffer is used where it lies.
inline bool is_copied(const mlx::core::array& x) { return x.buffer_size() <= 256 << 20; }
}  // namespace emulator

namespace mlx::core::metal {

using MTLFCList = std::vector<std::tuple<const void*, MTL::DataType, size_t>>;

class Device {
 public:
  MTL::Library* get_library(const std::string& name, const std::string& path) {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    if (text.str().find("[[kernel]]") == std::string::npos) {
      throw std::runtime_error("Failed to load the metallib from <" + path + ">");
    }
    return &libraries_.try_emplace(name, MTL::Library{path, text.str(), {}}).first->second;
  }

  // The text has to be the very text that was translated.
  MTL::Library* get_library(const std::string& name, const std::function<std::string()>& builder) {
    std::ostringstream translated;
    translated << std::ifstream(EMULATED_SOURCE).rdbuf();
    if (builder() != translated.str()) {
      throw std::runtime_error("[metal::Device] Unable to build metal library from source");
    }
    return &libraries_.try_emplace(name, MTL::Library{"source", builder(), {}}).first->second;
  }

  // A pipeline is cached by its hash name alone, so its first constants stick.
  MTL::ComputePipelineState* get_kernel(
      const std::string& name,
      MTL::Library* library,
      const std::string& hash_name = "",
      const MTLFCList& constants = {}) {
    // Templates get their names from macros, so only a plain kernel can be found in the text.
    const bool missing = constants.empty() && library->text.find(name) == std::string::npos;
    if (missing || !emulator::has_kernel(name)) {
      throw std::runtime_error("[metal::Device] Unable to load kernel " + name);
    }
    MTL::ComputePipelineState fresh = {library->origin, name, {}};
    for (const auto& [value, type, index] : constants) {
      fresh.constants[index].assign(
          static_cast<const char*>(value), type == MTL::DataTypeBool ? 1 : 4);
    }
    return &library->pipelines.try_emplace(hash_name.empty() ? name : hash_name, fresh)
                .first->second;
  }

 private:
  std::map<std::string, MTL::Library> libraries_;
};

// Kernels run on copies, aligned as Metal's buffers are and of exact size for AddressSanitizer.
class CommandEncoder {
 public:
  void set_compute_pipeline_state(MTL::ComputePipelineState* pipeline) {
    *this = {};
    pipeline_ = pipeline;
  }

  void set_input_array(const array& x, int index) { bind(x, index, false); }
  void set_output_array(array& x, int index) { bind(x, index, true); }

  template <typename T>
  void set_bytes(const T* values, int count, int index) {
    if (count * sizeof(T) > 4096) {
      throw std::runtime_error("[emulator] setBytes takes at most 4 KiB.");
    }
    const char* first = reinterpret_cast<const char*>(values);
    bytes_[index].assign(first, first + count * sizeof(T));
    buffers_[index] = bytes_[index].data();
  }

  void dispatch_threadgroups(MTL::Size grid, MTL::Size group) {
    if (grid.height * grid.depth * group.height * group.depth != 1) {
      throw std::runtime_error("[emulator] Only grids of one dimension are emulated.");
    }
    record(grid.width, group.width);
    emulator::run({pipeline_->name, pipeline_->constants, buffers_, grid.width, group.width});
    for (const auto& [original, copy] : copies_) {
      if (copy.written) {
        std::memcpy(original, copy.bytes.data(), copy.bytes.size());
      } else if (std::memcmp(original, copy.bytes.data(), copy.bytes.size()) != 0) {
        throw std::runtime_error("[emulator] The kernel wrote to a buffer bound as an input.");
      }
    }
  }

 private:
  struct Copy {
    std::vector<char> bytes;
    bool written = false;
  };

  void bind(const array& x, int index, bool written) {
    if (x.size() == 0 || index < 0 || index > 30) {
      throw std::runtime_error(
          "[emulator] An empty array, or an index outside 0 to 30, was bound.");
    }
    (written ? outputs_ : inputs_).push_back(index);
    char* original = const_cast<char*>(x.data<char>()) - x.offset();
    if (!emulator::is_copied(x)) {
      buffers_[index] = original + x.offset();
      return;
    }
    // By allocation, so that aliases stay aliases.
    Copy& copy = copies_[original];
    if (copy.bytes.empty()) {
      copy.bytes.assign(original, original + x.buffer_size());
    }
    copy.written |= written;
    buffers_[index] = copy.bytes.data() + x.offset();
  }

  void record(uint64_t threadgroups, uint64_t threads) const {
    const auto list = [](const char* name, const std::vector<int>& values) {
      emulator::log << ", \"" << name << "\": [";
      for (size_t i = 0; i < values.size(); ++i) {
        emulator::log << (i ? ", " : "") << values[i];
      }
      emulator::log << "]";
    };
    std::vector<int> constants;
    for (const auto& [index, bytes] : pipeline_->constants) {
      constants.push_back(bytes[0]);
    }
    emulator::log << "{\"kernel\": \"" << pipeline_->name << "\", \"library\": \""
                  << pipeline_->origin << "\", \"threadgroups\": " << threadgroups
                  << ", \"threads\": " << threads;
    list("constants", constants);
    list("inputs", inputs_);
    list("outputs", outputs_);
    emulator::log << "}\n";
  }

  MTL::ComputePipelineState* pipeline_ = nullptr;
  std::map<int, void*> buffers_;
  std::map<char*, Copy> copies_;
  std::map<int, std::vector<char>> bytes_;
  std::vector<int> inputs_;
  std::vector<int> outputs_;
};

inline Device& device(mlx::core::Device) {
  static Device only;
  return only;
}

inline CommandEncoder& get_command_encoder(Stream) {
  static CommandEncoder only;
  return only;
}

}  // namespace mlx::core::metal
