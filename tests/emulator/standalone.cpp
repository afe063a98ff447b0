// What standalone.py calls to describe a dispatch and run it.
#include <utility>

#include "runtime.h"

namespace {
emulator::Dispatch next;
}

extern "C" {

void emulator_set_constant(int index, const char* type, uint32_t bits) {
  next.constants[index] = {type, bits};
}

void emulator_set_buffer(int index, char* data, size_t size) {
  next.buffers[index] = data;
  next.outputs.emplace_back(data, size);
}

void emulator_set_threadgroup_length(int index, size_t length) {
  next.threadgroup_lengths[index] = length;
}

// `sizes` has three counts of threadgroups, and three of threads. Returns the error, or null.
const char* emulator_dispatch(const char* kernel, const uint64_t* sizes) {
  emulator::Dispatch dispatch = std::exchange(next, {});
  dispatch.kernel = kernel;
  dispatch.threadgroups = {sizes[0], sizes[1], sizes[2]};
  dispatch.threads = {sizes[3], sizes[4], sizes[5]};
  static std::string error;
  try {
    emulator::run(dispatch);
    return nullptr;
  } catch (const std::exception& caught) {
    error = caught.what();
    return error.c_str();
  }
}
}
