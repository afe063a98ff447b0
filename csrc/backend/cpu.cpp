#include "csrc/backend/cpu.h"

#include <array>

#include "csrc/backend/backend.h"
#include "csrc/backend/threads.h"
#include "csrc/errors.h"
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

  void launch(const Launch& launch, mx::Stream stream) override {
    std::array<void*, kMaxBindings> buffers = {};
    for (size_t i = 0; i < launch.bindings.size(); ++i) {
      if (const mx::array* x = launch.bindings[i].array) {
        buffers[i] = reinterpret_cast<void*>(address(*x));
      }
    }
    mx::cpu::get_command_encoder(stream).dispatch(
        [buffers, args = std::vector(launch.args.begin(), launch.args.end()),
         task = cpu::Task{launch.kernel, launch.format, launch.options, nullptr, nullptr},
         run = instruction_sets()[chosen_set].run, units = launch.units,
         threads = uint32_t(launch.bytes / kBytesPerThread)]() mutable {
          task.args = args.data();
          task.buffers = buffers.data();
          parallel_for(
              units, threads, [&](uint32_t begin, uint32_t end) { run(task, begin, end); });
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
      found.push_back({"avx512", cpu::run_avx512});
    }
    if (avx2) {
      found.push_back({"avx2", cpu::run_avx2});
    }
    found.push_back({"sse2", cpu::run_baseline});
#else
    found.push_back({"neon", cpu::run_baseline});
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
  refuse("mlx_fused", "The instruction set must be one that this processor runs, but got ", name);
}

Backend& cpu_backend() {
  static Backend& backend = *new CpuBackend;
  return backend;
}

}  // namespace mlx_fused
