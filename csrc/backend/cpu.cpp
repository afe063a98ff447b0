#include "csrc/backend/cpu.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "csrc/backend/backend.h"
#include "csrc/backend/entries.h"
#include "csrc/backend/threads.h"
#include "mlx/backend/cpu/encoder.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace mlx_fused {
namespace {

// Less than this takes a core about as long to move as another takes to wake.
constexpr size_t kBytesPerThread = 512 << 10;

std::atomic<size_t> chosen_set = 0;

// MLX takes large buffers fresh from the system. Faulting them in 4 KiB at a time costs several
// times as much as the kernel that fills them.
void prefer_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t size) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  if (size >= 2 * kHugePage) {
    const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
    const uintptr_t end = (address + size) & ~(kHugePage - 1);
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
}

class CpuBackend : public Backend {
 public:
  const char* name() const override { return "cpu"; }

  std::string describe() override {
    return std::string(instruction_sets()[chosen_set].name) + ", up to " +
        std::to_string(max_threads()) + " threads";
  }

  void allocate(mx::array& out, mx::Stream stream) override {
    Backend::allocate(out, stream);
    if (out.size() > 0) {
      prefer_huge_pages(address(out), out.nbytes());
    }
  }

  void hold(const mx::array& x, mx::Stream stream) override {
    mx::cpu::get_command_encoder(stream).add_temporary(x);
  }

  void launch(const Launch& launch, mx::Stream stream) override {
    const CpuEntry& entry = find_entry(instruction_sets()[chosen_set].tables, launch.kernel);
    std::array<uintptr_t, kMaxBindings> buffers = {};
    for (size_t i = 0; i < launch.bindings.size(); ++i) {
      if (const mx::array* x = launch.bindings[i].array) {
        buffers[i] = address(*x);
      }
    }
    std::array<std::byte, kMaxConstants * sizeof(uint32_t)> constants = {};
    std::ranges::copy(launch.constants, constants.begin());
    mx::cpu::get_command_encoder(stream).dispatch(
        [&entry, type = launch.type, buffers, constants, work = launch.work,
         args = std::vector(launch.args.begin(), launch.args.end())] {
          const CpuTask task = {type, buffers.data(), args.data(), constants.data()};
          parallel_for(
              work.units, uint32_t(work.bytes / kBytesPerThread),
              [&](uint32_t begin, uint32_t end) { entry.run(task, begin, end); });
        });
  }
};

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const auto& sets = *new std::vector([] {
    std::vector<InstructionSet> found;
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", MF_TABLES(avx512_entries)});
    }
    if (avx2) {
      found.push_back({"avx2", MF_TABLES(avx2_entries)});
    }
    found.push_back({"sse2", MF_TABLES(baseline_entries)});
#else
    found.push_back({"neon", MF_TABLES(baseline_entries)});
#endif
    return found;
  }());
  return sets;
}

void use_instruction_set(const std::string& name) {
  const auto& sets = instruction_sets();
  for (size_t i = 0; i < sets.size(); ++i) {
    if (name.empty() || name == sets[i].name) {
      chosen_set = i;
      return;
    }
  }
  throw std::invalid_argument(
      "[mlx_fused] The instruction set must be one that this processor runs, but got " + name +
      ".");
}

Backend& cpu_backend() {
  static Backend& backend = *new CpuBackend;
  return backend;
}

}  // namespace mlx_fused
