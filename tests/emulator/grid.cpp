// Two opposite orders put each thread once before and once after every other, so they show a
// missing barrier whether it should follow a write or precede one.
#include "grid.h"

#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "scheduler.h"

namespace emulator {
namespace {

// A dispatch within these limits is cheap enough to run in both orders.
constexpr size_t kRepeatedThreadgroups = 64;
constexpr size_t kRepeatedBytes = 4 << 20;

// All ones is NaN in every float format.
constexpr char kPoison = char(0xff);

// Each is an allocation of its own, so that AddressSanitizer knows where it ends.
std::map<int, std::vector<char>> threadgroup_memory;

uint3 to_vector(const std::array<uint64_t, 3>& size) {
  return {unsigned(size[0]), unsigned(size[1]), unsigned(size[2])};
}

uint3 position(size_t index, const std::array<uint64_t, 3>& size) {
  return to_vector({index % size[0], index / size[0] % size[1], index / size[0] / size[1]});
}

std::vector<BuiltIns> threads_of(const Dispatch& dispatch) {
  std::vector<BuiltIns> threads(volume(dispatch.threads));
  for (unsigned i = 0; i < threads.size(); ++i) {
    BuiltIns& thread = threads[i];
    thread.thread_position_in_threadgroup = position(i, dispatch.threads);
    thread.threads_per_threadgroup = to_vector(dispatch.threads);
    thread.threadgroups_per_grid = to_vector(dispatch.threadgroups);
    thread.threads_per_grid = thread.threads_per_threadgroup * thread.threadgroups_per_grid;
    thread.thread_index_in_threadgroup = i;
    thread.thread_index_in_simdgroup = i % kSimdWidth;
    thread.simdgroup_index_in_threadgroup = i / kSimdWidth;
    thread.simdgroups_per_threadgroup = (threads.size() + kSimdWidth - 1) / kSimdWidth;
    thread.threads_per_simdgroup = kSimdWidth;
  }
  return threads;
}

struct Grid {
  const Kernel& kernel;
  void* const* pointers;
  const Dispatch& dispatch;

  void run(bool backward, const Observer& observer = {}) const {
    std::vector<BuiltIns> threads = threads_of(dispatch);
    const size_t count = volume(dispatch.threadgroups);
    for (size_t turn = 0; turn < count; ++turn) {
      const size_t index = backward ? count - 1 - turn : turn;
      const uint3 group = position(index, dispatch.threadgroups);
      for (BuiltIns& thread : threads) {
        thread.threadgroup_position_in_grid = group;
        thread.thread_position_in_grid =
            group * thread.threads_per_threadgroup + thread.thread_position_in_threadgroup;
      }
      for (auto& [id, memory] : threadgroup_memory) {
        std::memset(memory.data(), kPoison, memory.size());
      }
      // Half of the threadgroups go the other way, in a pattern that no stride of the grid follows.
      const bool odd = std::popcount(index) % 2 == 1;
      run_threadgroup(kernel, pointers, threads, backward != odd, observer);
    }
  }

  std::string save() const {
    std::string saved;
    for (const std::span<char> output : dispatch.outputs) {
      saved.append(output.data(), output.size());
    }
    return saved;
  }

  void restore(const std::string& saved) const {
    size_t at = 0;
    for (const std::span<char> output : dispatch.outputs) {
      at += saved.copy(output.data(), output.size(), at);
    }
  }

  // The first byte of the outputs that is not as it was saved, or null.
  const char* first_change(const std::string& saved) const {
    const char* old = saved.data();
    for (const std::span<char> output : dispatch.outputs) {
      if (std::memcmp(output.data(), old, output.size()) != 0) {
        return &*std::mismatch(output.begin(), output.end(), old).first;
      }
      old += output.size();
    }
    return nullptr;
  }

  // Whether one thread overwrites what another has stored in this byte.
  bool is_contested(const char* byte, const std::string& before, bool backward) const {
    restore(before);
    char value = *byte;
    std::optional<std::array<unsigned, 3>> writer;
    bool contested = false;
    run(backward, [&](const BuiltIns& thread) {
      if (std::exchange(value, *byte) != *byte) {
        const uint3 at = thread.thread_position_in_grid;
        const std::array<unsigned, 3> place = {at.x, at.y, at.z};
        contested |= writer && writer != place;
        writer = place;
      }
    });
    return contested;
  }
};

}  // namespace

extern "C" void* emulator_threadgroup_memory(int id, size_t size) {
  return threadgroup_memory.try_emplace(id, size, kPoison).first->second.data();
}

void free_threadgroup_memory() { threadgroup_memory.clear(); }

void run_grid(const Kernel& kernel, void* const* pointers, const Dispatch& dispatch) {
  const Grid grid = {kernel, pointers, dispatch};
  size_t bytes = 0;
  for (const std::span<char> output : dispatch.outputs) {
    bytes += output.size();
  }
  if (volume(dispatch.threadgroups) > kRepeatedThreadgroups || bytes > kRepeatedBytes) {
    return grid.run(true);
  }
  const std::string before = grid.save();
  grid.run(false);
  const std::string forward = grid.save();
  grid.restore(before);
  grid.run(true);
  // Two tokens may be given the same slot, and then either may win.
  const char* byte = grid.first_change(forward);
  if (byte && !grid.is_contested(byte, before, false) && !grid.is_contested(byte, before, true)) {
    fail("The result of " + dispatch.kernel + " depends on the order in which threads run.");
  }
}

}  // namespace emulator
