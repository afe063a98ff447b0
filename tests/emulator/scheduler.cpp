// One thread runs at a time, and a thread that waits keeps its place on a stack of its own.
#include "scheduler.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstring>

#include "runtime.h"

// Saves the registers that a call must keep, and resumes another stack. swapcontext would add a
// system call to every step of every lane.
extern "C" void emulator_switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
emulator_switch_stack:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");

extern "C" {
// A hash of the calls and the turns of loops that led the running thread here. See paths.py.
uint64_t emulator_path;
}

namespace emulator {
namespace {

// Not a power of two, or the tops of all stacks would compete for the same lines of the cache.
constexpr size_t kStackBytes = (128 << 10) + 320;

enum class State { at_collective, at_barrier, done, failed };

// What a lane shows to the others in a collective.
using Offer = std::array<uint32_t, 8>;

struct Thread {
  const BuiltIns* built_ins;
  void* stack_pointer;
  State state;
  uint64_t path;
  uint64_t passed;  // A hash of the paths of the barriers at which it did not have to wait.
  Offer offer;
};

alignas(16) char stacks[kMaxThreads][kStackBytes];
Thread threads[kMaxThreads];
Thread* current;
void* scheduler;

const Kernel* kernel;
void* const* pointers;
const char* complaint;
// Those of the collective that the running SIMD group has just left.
alignas(16) Offer offers[kSimdWidth];

uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash + value + 1) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 32;
}

void wait(State state) {
  current->state = state;
  current->path = emulator_path;
  emulator_switch_stack(&current->stack_pointer, scheduler);
}

// It never returns, so AddressSanitizer would never clear its frame.
[[clang::no_sanitize("address")]] void thread_main() {
  kernel->run(*current->built_ins, pointers);
  wait(State::done);
}

void start(size_t index, const BuiltIns& built_ins) {
  // Six registers, the address to resume at, and a return address.
  void** frame = reinterpret_cast<void**>(std::end(stacks[index])) - 8;
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void*>(thread_main);
  threads[index] = {&built_ins, frame, State::at_barrier, 0, 0, {}};
}

// The threads' frames are given up, and must not stay poisoned for the next dispatch.
[[noreturn]] void abandon(const std::string& why) {
  ASAN_UNPOISON_MEMORY_REGION(stacks, sizeof stacks);
  fail(why + " The kernel is " + kernel->name + ".");
}

void resume(Thread& thread) {
  current = &thread;
  emulator_path = thread.path;
  emulator_switch_stack(&scheduler, thread.stack_pointer);
  if (thread.state == State::failed) {
    abandon(complaint);
  }
}

std::string describe(const Thread& thread) {
  constexpr const char* kStates[] = {" is at a collective", " is at a barrier", " has returned"};
  return "thread " + std::to_string(&thread - threads) + kStates[int(thread.state)];
}

void require_together(std::span<const Thread> group, const char* otherwise) {
  const Thread& first = group.front();
  for (const Thread& other : group) {
    if (other.state != first.state || other.path != first.path || other.passed != first.passed) {
      abandon(
          otherwise + describe(first) + ", and " + describe(other) +
          (other.state == first.state ? " by another path." : "."));
    }
  }
}

// Runs as far as the next barrier, ahead of the other SIMD groups.
void run_simdgroup(std::span<Thread> lanes, bool backward, const Observer& observer) {
  for (;;) {
    bool collective = false;
    for (size_t turn = 0; turn < lanes.size(); ++turn) {
      Thread& lane = lanes[backward ? lanes.size() - 1 - turn : turn];
      resume(lane);
      if (observer) {
        observer(*lane.built_ins);
      }
      collective |= lane.state == State::at_collective;
    }
    if (!collective) {
      return;
    }
    require_together(lanes, "Not every lane reached the same SIMD-group collective: ");
    std::memset(offers, 0xff, sizeof offers);
    std::ranges::transform(lanes, offers, &Thread::offer);
  }
}

}  // namespace

void run_threadgroup(
    const Kernel& chosen,
    void* const* arguments,
    std::span<const BuiltIns> built_ins,
    bool backward,
    const Observer& observer) {
  kernel = &chosen;
  pointers = arguments;
  const std::span all(threads, built_ins.size());
  for (size_t i = 0; i < all.size(); ++i) {
    start(i, built_ins[i]);
  }
  const size_t simdgroups = built_ins.front().simdgroups_per_threadgroup;
  while (all.front().state != State::done) {
    for (size_t turn = 0; turn < simdgroups; ++turn) {
      const size_t first = (backward ? simdgroups - 1 - turn : turn) * kSimdWidth;
      const size_t lanes = std::min<size_t>(kSimdWidth, all.size() - first);
      run_simdgroup(all.subspan(first, lanes), backward, observer);
    }
    require_together(all, "Not every thread reached the same barrier: ");
  }
}

// What shaders call. language/metal_builtins.h describes them.
extern "C" {

void emulator_extend_path(uint64_t step) { emulator_path = mix(emulator_path, step); }

void emulator_barrier(bool orders_memory) {
  if (orders_memory) {
    wait(State::at_barrier);
  } else {
    current->passed = mix(current->passed, emulator_path);
  }
}

const void* emulator_exchange(const void* offer, size_t size) {
  std::memcpy(current->offer.data(), offer, size);
  wait(State::at_collective);
  return offers;
}

unsigned emulator_lane() { return current->built_ins->thread_index_in_simdgroup; }

unsigned emulator_lanes() {
  const uint3 size = current->built_ins->threads_per_threadgroup;
  const unsigned first = current->built_ins->simdgroup_index_in_threadgroup * kSimdWidth;
  return std::min(kSimdWidth, size.x * size.y * size.z - first);
}

void emulator_fail(const char* why) {
  complaint = why;
  wait(State::failed);
}
}

}  // namespace emulator
