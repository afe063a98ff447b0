// Runs Metal kernels that translate.py has compiled for this CPU. Errors are exceptions.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace emulator {

struct Dispatch {
  std::string kernel;
  std::map<int, std::string> constants;  // The bytes of each function constant.
  std::map<int, void*> buffers;
  uint64_t threadgroups;
  uint64_t threads;
};

bool has_kernel(const std::string& name);

// Not thread-safe.
void run(const Dispatch& dispatch);

}  // namespace emulator
