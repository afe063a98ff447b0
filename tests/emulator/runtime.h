// Runs Metal kernels that translate.py has compiled for this CPU. Errors are exceptions.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernel.h"

namespace emulator {

struct Constant {
  std::string type;  // As C++ spells it.
  uint32_t bits;
};

struct Dispatch {
  std::string kernel;
  std::map<int, Constant> constants;
  std::map<int, void*> buffers;
  std::map<int, size_t> threadgroup_lengths;
  std::vector<std::span<char>> outputs;  // All the memory that the kernel may write.
  std::array<uint64_t, 3> threadgroups;
  std::array<uint64_t, 3> threads;
};

[[noreturn]] inline void fail(const std::string& why) {
  throw std::runtime_error("[emulator] " + why);
}

// Null if the shader has none of that name.
const Kernel* find_kernel(const std::string& name);

// What the kernel declares, and what the dispatch sets.
size_t threadgroup_bytes(const Dispatch& dispatch);

// Not thread-safe.
void run(const Dispatch& dispatch);

}  // namespace emulator
