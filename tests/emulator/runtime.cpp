// One threadgroup runs at a time, and a thread that waits keeps its place on a stack of its own.
#include "runtime.h"

#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

namespace emulator {
namespace {

constexpr size_t kSimdWidth = 32;
constexpr size_t kMaxThreads = 1024;
// Half of what Metal has, since its shader validation doubles what a kernel declares.
constexpr size_t kMaxThreadgroupBytes = 16 << 10;
constexpr size_t kStackBytes = 128 << 10;

enum class State { unstarted, at_simd_sum, at_barrier, done };

struct Thread {
  // Named after Metal's attributes, for the generated table of kernels.
  unsigned thread_position_in_grid;
  unsigned thread_position_in_threadgroup;
  unsigned threadgroup_position_in_grid;

  State state;
  int line;
  float value;
  ucontext_t context;
};

struct Constant {
  int index;
  void* storage;
  size_t size;
};

struct Kernel {
  std::vector<int> buffers;
  std::vector<Constant> constants;
  void (*run)(const Thread&);
};

void* buffers[31];
std::map<int, std::vector<char>> threadgroup_memory;
std::vector<Thread> threads;
const Kernel* kernel;
Thread* current;
ucontext_t scheduler;

template <typename... Arguments>
void call(void (*entry)(), Arguments... arguments) {
  reinterpret_cast<void (*)(Arguments...)>(entry)(arguments...);
}

}  // namespace

#include "kernels.inc"  // Defines `kernels`, by name.

namespace {

void require(bool condition, const std::string& otherwise) {
  if (!condition) {
    throw std::runtime_error("[emulator] " + otherwise);
  }
}

void wait_at(State state, int line) {
  current->state = state;
  current->line = line;
  swapcontext(&current->context, &scheduler);
}

// Switching stacks is slow, so a thread that ends hands its stack to the next of its SIMD group.
void run_threads() {
  for (;; ++current) {
    kernel->run(*current);
    current->state = State::done;
    current->line = 0;
    const size_t next = current - threads.data() + 1;
    if (next == threads.size() || next % kSimdWidth == 0 ||
        threads[next].state != State::unstarted) {
      return;
    }
  }
}

// Runs threads `first` to `end` until each waits or ends.
void advance(size_t first, size_t end) {
  static const std::unique_ptr<char[]> stacks(new char[kStackBytes * kMaxThreads]);
  for (size_t i = first; i < end; i = current - threads.data() + 1) {
    current = &threads[i];
    if (current->state == State::unstarted) {
      getcontext(&current->context);
      current->context.uc_stack = {&stacks[kStackBytes * i], 0, kStackBytes};
      current->context.uc_link = &scheduler;
      makecontext(&current->context, run_threads, 0);
    }
    if (current->state != State::done) {
      swapcontext(&scheduler, &current->context);
    }
  }
}

bool together(size_t first, size_t end) {
  return std::all_of(&threads[first], threads.data() + end, [&](const Thread& thread) {
    return thread.state == threads[first].state && thread.line == threads[first].line;
  });
}

// Each SIMD group runs as far ahead as it can, so a missing barrier tends to read poison.
void run_threadgroup() {
  do {
    for (size_t first = 0; first < threads.size(); first += kSimdWidth) {
      const size_t end = std::min(first + kSimdWidth, threads.size());
      for (advance(first, end); threads[first].state == State::at_simd_sum; advance(first, end)) {
        require(together(first, end), "A SIMD group diverged at a simd_sum.");
        float sum = 0;
        std::for_each(&threads[first], threads.data() + end, [&](Thread& t) { sum += t.value; });
        std::for_each(&threads[first], threads.data() + end, [&](Thread& t) { t.value = sum; });
      }
    }
    require(together(0, threads.size()), "Not every thread reached the same barrier.");
  } while (threads[0].state != State::done);

  size_t bytes = 0;
  for (const auto& [id, memory] : threadgroup_memory) {
    bytes += memory.size();
  }
  require(bytes <= kMaxThreadgroupBytes, "More than 16 KiB of threadgroup memory.");
}

}  // namespace

extern "C" void emulator_barrier(int line) { wait_at(State::at_barrier, line); }

extern "C" float emulator_simd_sum(float value, int line) {
  current->value = value;
  wait_at(State::at_simd_sum, line);
  return current->value;
}

// Starts as NaN in every float format.
extern "C" void* emulator_threadgroup_memory(int id, size_t size) {
  return threadgroup_memory.try_emplace(id, size, char(0xff)).first->second.data();
}

bool has_kernel(const std::string& name) { return kernels.contains(name); }

void run(const Dispatch& dispatch) {
  kernel = &kernels.at(dispatch.kernel);
  for (int index : kernel->buffers) {
    require(dispatch.buffers.contains(index), "Buffer " + std::to_string(index) + " is not bound.");
    buffers[index] = dispatch.buffers.at(index);
  }
  for (const auto [index, storage, size] : kernel->constants) {
    require(
        dispatch.constants.contains(index) && dispatch.constants.at(index).size() == size,
        "Function constant " + std::to_string(index) + " is unset or has the wrong size.");
    std::memcpy(storage, dispatch.constants.at(index).data(), size);
  }
  require(dispatch.threads > 0 && dispatch.threadgroups > 0, "The grid is empty.");
  require(dispatch.threads <= kMaxThreads, "More than 1024 threads in a threadgroup.");

  threads.resize(dispatch.threads);
  for (unsigned group = 0; group < dispatch.threadgroups; ++group) {
    for (unsigned i = 0; i < threads.size(); ++i) {
      threads[i].thread_position_in_grid = group * threads.size() + i;
      threads[i].thread_position_in_threadgroup = i;
      threads[i].threadgroup_position_in_grid = group;
      threads[i].state = State::unstarted;
    }
    threadgroup_memory.clear();
    run_threadgroup();
  }
}

}  // namespace emulator
