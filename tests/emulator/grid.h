// Runs the threadgroups of a dispatch, one at a time and in more than one order.
#pragma once

#include "runtime.h"

namespace emulator {

inline size_t volume(const std::array<uint64_t, 3>& size) { return size[0] * size[1] * size[2]; }

// `id` is a variable's place in the source, or the complement of an argument's index.
extern "C" void* emulator_threadgroup_memory(int id, size_t size);
void free_threadgroup_memory();

void run_grid(const Kernel& kernel, void* const* pointers, const Dispatch& dispatch);

}  // namespace emulator
