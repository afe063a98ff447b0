// Checks a dispatch against its kernel, and finds the kernel's arguments.
#include "runtime.h"

#include <cstring>

#include "grid.h"
#include "scheduler.h"

namespace emulator {
namespace {

// Half of what Metal has, since its shader validation doubles what a kernel declares.
constexpr size_t kMaxThreadgroupBytes = 16 << 10;
constexpr size_t kMaxPointers = 2 * 31;

// No address near this one is valid on x86-64, so an access faults whatever its offset.
void* const kAbsent = reinterpret_cast<void*>(0xdead'0000'0000'0000);

void check_sizes(const Kernel& kernel, const Dispatch& dispatch) {
  if (volume(dispatch.threads) == 0 || volume(dispatch.threadgroups) == 0) {
    fail("The grid is empty.");
  }
  if (const unsigned most = std::min(kernel.max_threads, kMaxThreads);
      volume(dispatch.threads) > most) {
    fail("More than " + std::to_string(most) + " threads in a threadgroup.");
  }
  for (int axis = 0; axis < 3; ++axis) {
    if (dispatch.threadgroups[axis] > UINT32_MAX / dispatch.threads[axis]) {
      fail("A position in the grid does not fit 32 bits.");
    }
  }
  for (const auto [index, length] : dispatch.threadgroup_lengths) {
    if (length % 16 != 0) {
      fail("The length of threadgroup memory must be a multiple of 16.");
    }
  }
  if (threadgroup_bytes(dispatch) > kMaxThreadgroupBytes) {
    fail("More than 16 KiB of threadgroup memory.");
  }
}

}  // namespace

void read_constant(
    const Dispatch& dispatch, int index, const char* type, void* value, unsigned size) {
  const auto found = dispatch.constants.find(index);
  if (found == dispatch.constants.end() || found->second.type != type) {
    fail("Function constant " + std::to_string(index) + " is unset or is not " + type + ".");
  }
  std::memcpy(value, &found->second.bits, size);
}

void* buffer_argument(const Dispatch& dispatch, int index, bool present) {
  if (present && !dispatch.buffers.contains(index)) {
    fail("Buffer " + std::to_string(index) + " is not bound.");
  }
  return present ? dispatch.buffers.at(index) : kAbsent;
}

void* threadgroup_argument(const Dispatch& dispatch, int index, bool present) {
  const auto found = dispatch.threadgroup_lengths.find(index);
  if (present && (found == dispatch.threadgroup_lengths.end() || found->second == 0)) {
    fail("The length of threadgroup memory " + std::to_string(index) + " is not set.");
  }
  return present ? emulator_threadgroup_memory(~index, found->second) : kAbsent;
}

const Kernel* find_kernel(const std::string& name) {
  const Kernel* kernel = kernels;
  while (kernel->name && kernel->name != name) {
    ++kernel;
  }
  return kernel->name ? kernel : nullptr;
}

size_t threadgroup_bytes(const Dispatch& dispatch) {
  size_t bytes = find_kernel(dispatch.kernel)->declared_threadgroup_bytes;
  for (const auto [index, length] : dispatch.threadgroup_lengths) {
    bytes += length;
  }
  return bytes;
}

void run(const Dispatch& dispatch) {
  const Kernel* kernel = find_kernel(dispatch.kernel);
  if (!kernel) {
    fail("No kernel is named " + dispatch.kernel + ".");
  }
  check_sizes(*kernel, dispatch);
  free_threadgroup_memory();
  void* pointers[kMaxPointers];
  kernel->bind(dispatch, pointers);
  run_grid(*kernel, pointers, dispatch);
}

}  // namespace emulator
