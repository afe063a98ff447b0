// Runs the threads of one threadgroup, and checks that they wait for each other in the same places.
#pragma once

#include <functional>
#include <span>

#include "kernel.h"

namespace emulator {

constexpr unsigned kSimdWidth = 32;
constexpr unsigned kMaxThreads = 1024;

// Called each time that a thread waits or returns.
using Observer = std::function<void(const BuiltIns&)>;

// `backward` reverses the order of the SIMD groups, and of the lanes of each.
void run_threadgroup(
    const Kernel& kernel,
    void* const* pointers,
    std::span<const BuiltIns> threads,
    bool backward,
    const Observer& observer);

}  // namespace emulator
