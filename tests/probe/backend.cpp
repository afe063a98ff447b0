// Stands in front of a real back end. It logs each launch, and can change it in a few ways.
#include "csrc/backend/scratch.h"

#include <utility>
#include <vector>

namespace mlx_fused {
namespace {

std::string launches;

// Enough to show on a GPU that other processes keep busy.
constexpr int kRepeats = 1000;

class Probe : public Backend {
 public:
  Probe(std::string mode, Backend& inner) : mode_(std::move(mode)), inner_(inner) {}

  const char* name() const override { return inner_.name(); }
  std::string describe() override { return inner_.describe(); }
  uint32_t max_threadgroup_bytes() const override { return inner_.max_threadgroup_bytes(); }
  uint32_t cores() const override { return inner_.cores(); }
  void allocate(mx::array& out, mx::Stream stream) override { inner_.allocate(out, stream); }
  void hold(const mx::array& x, mx::Stream stream) override { inner_.hold(x, stream); }
  uintptr_t address(const mx::array& x) const override { return inner_.address(x); }

  void launch(const Launch& launch, mx::Stream stream) override {
    launches +=
        std::to_string(launch.grid.threadgroups.x) + " " + std::to_string(launch.after.size());
    launches += "\n";
    Launch changed = launch;
    std::vector<Binding> bindings(launch.bindings.begin(), launch.bindings.end());
    changed.bindings = bindings;
    if (mode_ == "misname") {
      changed.kernel = "nameless";
    }
    // Attention and the writes give the same result however often they run.
    if (mode_ == "slow " + std::string(launch.family)) {
      for (int i = 0; i < kRepeats; ++i) {
        inner_.launch(changed, stream);
      }
    }
    if (mode_ != "twice") {
      return inner_.launch(changed, stream);
    }
    // The kernel's result goes to scratch memory, and is then its first input.
    const Binding out = bindings.back();
    const mx::array between = scratch(inner_, out.array->shape(), out.array->dtype(), stream);
    bindings.back().array = &between;
    inner_.launch(changed, stream);
    bindings.front() = {&between, true};
    bindings.back() = out;
    inner_.launch(changed, stream);
  }

 private:
  std::string mode_;
  Backend& inner_;
};

}  // namespace

extern "C" Backend* mlx_fused_create_backend(const char* mode, Backend* inner) {
  return new Probe(mode, *inner);
}

// A line for each launch since the last call: its threadgroups, and how many arrays it waits for.
extern "C" const char* probe_take_log() {
  static std::string taken;
  taken = std::exchange(launches, "");
  return taken.c_str();
}

}  // namespace mlx_fused
