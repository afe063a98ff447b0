// Takes the place of MLX's header, so that the real Metal back end drives the emulator.
// It keeps MLX's ways where they can hide a fault: caches by name, and hazards by binding.
#pragma once

#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <set>
#include <sstream>
#include <stdexcept>

#include "command_buffer.h"
#include "mlx/array.h"
#include "mlx/stream.h"
#include "runtime.h"

namespace NS {
using UInteger = uintptr_t;
}

namespace MTL {

enum DataType { DataTypeUInt, DataTypeBool, DataTypeInt };

class Buffer;

struct Size {
  Size(uint64_t x, uint64_t y, uint64_t z) : width(x), height(y), depth(z) {}
  uint64_t width, height, depth;
};

struct ComputePipelineState {
  size_t maxTotalThreadsPerThreadgroup() const {
    return std::min(emulator::find_kernel(name)->max_threads, 256u);
  }
  size_t staticThreadgroupMemoryLength() const {
    return emulator::find_kernel(name)->declared_threadgroup_bytes;
  }

  std::string origin;
  std::string name;
  std::string unique_name;
  std::map<int, emulator::Constant> constants;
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
inline CommandBuffer command_buffer;
inline size_t lookups = 0;
inline std::string spoiled;  // The unique name of a pipeline that is to be wrong.

extern "C" [[gnu::used]] inline void emulator_spoil(const char* pipeline) { spoiled = pipeline; }

// Runs a dispatch, and then flips the signs in the last 16 bytes that it has changed.
inline void run_spoiled(const Dispatch& dispatch) {
  std::vector<std::string> before;
  for (const std::span<char> output : dispatch.outputs) {
    before.emplace_back(output.begin(), output.end());
  }
  run(dispatch);
  for (size_t i = before.size(); i-- > 0;) {
    const std::span<char> now = dispatch.outputs[i];
    const size_t end =
        now.rend() - std::mismatch(now.rbegin(), now.rend(), before[i].rbegin()).first;
    for (size_t at = end / 2 * 2; at > 0 && at + 16 > end; at -= 2) {
      now[at - 1] ^= char(0x80);
    }
    if (end > 0) {
      return;
    }
  }
}

extern "C" [[gnu::used]] inline void emulator_start_afresh() {
  log.str("");
  command_buffer = {};
  lookups = 0;
}

// A very large buffer is used where it lies.
inline bool is_copied(const mlx::core::array& x) { return x.buffer_size() <= 256 << 20; }
}  // namespace emulator

namespace mlx::core::metal {

using MTLFCList = std::vector<std::tuple<const void*, MTL::DataType, NS::UInteger>>;

class Device {
 public:
  // MLX reads the same variable.
  std::string get_architecture() const {
    const char* name = std::getenv("MLX_METAL_GPU_ARCH");
    return name ? name : "applegpu_g13g";
  }

  MTL::Library* get_library(const std::string& name, const std::string& path) {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    if (text.str().find("[[kernel]]") == std::string::npos) {
      throw std::runtime_error("Failed to load the metallib from <" + path + ">");
    }
    return &libraries_.try_emplace(name, MTL::Library{path, text.str(), {}}).first->second;
  }

  // The text has to be that of a family, from the bundle that was translated.
  MTL::Library* get_library(const std::string& name, const std::function<std::string()>& builder) {
    if (!libraries_.contains(name)) {
      for (const auto& file : std::filesystem::directory_iterator(EMULATED_FOLDER)) {
        std::ostringstream text;
        if (file.path().extension() == ".metal" && text << std::ifstream(file.path()).rdbuf() &&
            text.str() == builder()) {
          libraries_[name] = {"source of " + file.path().stem().string(), builder(), {}};
        }
      }
    }
    if (!libraries_.contains(name)) {
      throw std::runtime_error("[metal::Device] Unable to build metal library from source");
    }
    return &libraries_[name];
  }

  // A pipeline is cached by its hash name alone, so its first constants stick.
  MTL::ComputePipelineState* get_kernel(
      const std::string& name,
      MTL::Library* library,
      const std::string& hash_name = "",
      const MTLFCList& constants = {}) {
    ++emulator::lookups;
    // Templates get their names from macros, so only a plain kernel can be found in the text.
    const bool missing = constants.empty() && library->text.find(name) == std::string::npos;
    if (missing || !emulator::find_kernel(name)) {
      throw std::runtime_error("[metal::Device] Unable to load kernel " + name);
    }
    MTL::ComputePipelineState fresh = {
        library->origin, name, hash_name.empty() ? name : hash_name, {}};
    for (const auto& [value, type, index] : constants) {
      constexpr const char* kTypes[] = {"unsigned int", "bool", "int"};
      fresh.constants[index] = {kTypes[type], 0};
      std::memcpy(&fresh.constants[index].bits, value, type == MTL::DataTypeBool ? 1 : 4);
    }
    return &library->pipelines.try_emplace(fresh.unique_name, fresh).first->second;
  }

 private:
  std::map<std::string, MTL::Library> libraries_;
};

// Kernels run on copies, aligned as Metal's buffers are and of exact size for AddressSanitizer.
class CommandEncoder {
 public:
  void set_compute_pipeline_state(MTL::ComputePipelineState* pipeline) {
    const bool inherits_memory = !left_set_.empty();
    *this = {};
    if (inherits_memory) {
      emulator::fail("The last dispatch left a length of threadgroup memory set.");
    }
    pipeline_ = pipeline;
  }

  // MLX puts no barrier between dispatches for a buffer that is bound in this way alone.
  void set_buffer(const MTL::Buffer* buffer, int index, int64_t /* offset */ = 0) {
    emulator::command_buffer.add_uncounted(buffer);
    untracked_.insert(index);
  }

  void set_input_array(const array& x, int index, int64_t offset = 0) {
    bind(x, index, offset, false);
  }

  void set_output_array(array& x, int index, int64_t offset = 0) { bind(x, index, offset, true); }

  // A kernel has ended when its dispatch returns, so nothing has to be kept alive for it. But MLX
  // puts no fence between encoders for a temporary, so a dispatch tells which ones it binds.
  void add_temporary(array x) { emulator::command_buffer.add_temporary(x); }

  template <typename T>
  void set_bytes(const T* values, int count, int index) {
    if (count * sizeof(T) > 4096) {
      emulator::fail("setBytes takes at most 4 KiB.");
    }
    const char* first = reinterpret_cast<const char*>(values);
    bytes_[index].assign(first, first + count * sizeof(T));
    dispatch_.buffers[index] = bytes_[index].data();
  }

  template <typename T>
  void set_bytes(const T& value, int index) {
    set_bytes(&value, 1, index);
  }

  void set_threadgroup_memory_length(size_t length, int index) {
    if (length > 0) {
      dispatch_.threadgroup_lengths[index] = length;
    } else {
      dispatch_.threadgroup_lengths.erase(index);
      left_set_.erase(index);
    }
  }

  void dispatch_threadgroups(MTL::Size grid, MTL::Size group) {
    if (!pipeline_) {
      emulator::fail("Each dispatch must set its pipeline, and then its arguments.");
    }
    if (!untracked_.empty()) {
      emulator::fail("set_input_array or set_output_array must follow set_buffer at its index.");
    }
    if (group.width * group.height * group.depth > pipeline_->maxTotalThreadsPerThreadgroup()) {
      emulator::fail("More threads in a threadgroup than the pipeline allows.");
    }
    dispatch_.kernel = pipeline_->name;
    dispatch_.constants = pipeline_->constants;
    dispatch_.threadgroups = {grid.width, grid.height, grid.depth};
    dispatch_.threads = {group.width, group.height, group.depth};
    emulator::command_buffer.end_dispatch();
    record();
    (pipeline_->unique_name == emulator::spoiled ? emulator::run_spoiled
                                                 : emulator::run)(dispatch_);
    for (const auto& [original, copy] : copies_) {
      if (copy.written) {
        std::memcpy(original, copy.bytes.data(), copy.bytes.size());
      } else if (std::memcmp(original, copy.bytes.data(), copy.bytes.size()) != 0) {
        emulator::fail("The kernel wrote to a buffer bound as an input.");
      }
    }
    const auto lengths = dispatch_.threadgroup_lengths;
    *this = {};
    left_set_ = lengths;
  }

 private:
  struct Copy {
    std::vector<char> bytes;
    bool written = false;
  };

  void bind(const array& x, int index, int64_t offset, bool written) {
    if (x.size() == 0 || index < 0 || index > 30) {
      emulator::fail("An empty array, or an index outside 0 to 30, was bound.");
    }
    emulator::command_buffer.add(x);
    untracked_.erase(index);
    (written ? outputs_ : inputs_).push_back(index);
    if (emulator::command_buffer.is_temporary(x)) {
      temporaries_.push_back(index);
    }
    char* memory = const_cast<char*>(x.data<char>()) - x.offset();
    if (emulator::is_copied(x)) {
      // By allocation, so that aliases stay aliases.
      Copy& copy = copies_[memory];
      if (copy.bytes.empty()) {
        copy.bytes.assign(memory, memory + x.buffer_size());
      }
      copy.written |= written;
      memory = copy.bytes.data();
    }
    if (written) {
      dispatch_.outputs.emplace_back(memory, x.buffer_size());
    }
    dispatch_.buffers[index] = memory + x.offset() + offset;
  }

  void record() const {
    const auto list = [](const char* name, const auto& values) {
      emulator::log << ", \"" << name << "\": [";
      for (size_t i = 0; i < values.size(); ++i) {
        emulator::log << (i ? ", " : "") << values[i];
      }
      emulator::log << "]";
    };
    std::vector<int64_t> constants;
    for (const auto& [index, constant] : pipeline_->constants) {
      constants.push_back(constant.type == "int" ? int32_t(constant.bits) : int64_t(constant.bits));
    }
    emulator::log << "{\"kernel\": \"" << pipeline_->name << "\", \"library\": \""
                  << pipeline_->origin << "\", \"pipeline\": \"" << pipeline_->unique_name
                  << "\", \"threadgroup_bytes\": " << emulator::threadgroup_bytes(dispatch_)
                  << ", \"commits\": " << emulator::command_buffer.commits()
                  << ", \"lookups\": " << emulator::lookups;
    list("threadgroups", dispatch_.threadgroups);
    list("threads", dispatch_.threads);
    list("constants", constants);
    list("inputs", inputs_);
    list("outputs", outputs_);
    list("temporaries", temporaries_);
    emulator::log << "}\n";
  }

  MTL::ComputePipelineState* pipeline_ = nullptr;
  emulator::Dispatch dispatch_;
  std::map<char*, Copy> copies_;
  std::map<int, std::vector<char>> bytes_;
  std::set<int> untracked_;
  decltype(dispatch_.threadgroup_lengths) left_set_;  // Metal keeps these for the next kernel.
  std::vector<int> inputs_;
  std::vector<int> temporaries_;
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
