// The Metal back end: binds buffers and dispatches.
#include "csrc/mlx_compat/metal.h"

#include "csrc/backend/backend.h"
#include "csrc/backend/metal_shaders.h"

namespace mlx_fused {
namespace {

// No kernel reads this binding index, the last that Metal has.
constexpr int kOrderingIndex = 30;

MTL::Size as_mtl_size(Size size) { return MTL::Size(size.x, size.y, size.z); }

void bind(mx::metal::CommandEncoder& encoder, const Binding& binding, int index) {
  if (binding.is_pool) {
    leave_out_of_commit_limit(encoder, *binding.array, index);
  }
  if (binding.written) {
    encoder.set_output_array(const_cast<mx::array&>(*binding.array), index);
  } else {
    encoder.set_input_array(*binding.array, index);
  }
}

class MetalBackend : public Backend {
 public:
  explicit MetalBackend(const char* shaders) : shaders_(shaders) {}

  const char* name() const override { return "metal"; }

  // Half of what Metal has, since its shader validation doubles what a kernel uses.
  uint32_t max_threadgroup_bytes() const override { return 16 << 10; }

  // Metal does not count them. Like MLX, this goes by the last letter of the architecture's name.
  uint32_t cores() const override {
    switch (mx::metal::device(mx::Device::gpu).get_architecture().back()) {
      case 'd':  // Ultra: 48 to 80.
        return 64;
      case 's':  // Max: 24 to 40. A Pro, with 14 to 20, has this letter too.
        return 32;
      default:  // 7 to 10.
        return 16;
    }
  }

  std::string describe() override { return shaders_.describe(); }
  void register_library(const std::string& path) override { shaders_.replace(path); }

  void hold(const mx::array& x, mx::Stream stream) override {
    mx::metal::get_command_encoder(stream).add_temporary(x);
  }

  void launch(const Launch& launch, mx::Stream stream) override {
    const Grid& grid = launch.grid;
    MTL::ComputePipelineState* pipeline = shaders_.pipeline(launch);
    const uint32_t threads = grid.threads.x * grid.threads.y * grid.threads.z;
    if (pipeline->maxTotalThreadsPerThreadgroup() < threads) {
      throw std::runtime_error(
          "[mlx_fused] This GPU cannot run " + std::to_string(threads) + " threads of " +
          std::string(launch.kernel) + " in one threadgroup.");
    }

    auto& encoder = mx::metal::get_command_encoder(stream);
    encoder.set_compute_pipeline_state(pipeline);
    const int count = int(launch.bindings.size());
    for (int i = 0; i < count; ++i) {
      if (launch.bindings[i].array) {
        bind(encoder, launch.bindings[i], i);
      }
    }
    for (const mx::array& x : launch.after) {
      // It may be another pool. Anything else was counted when it was made.
      if (x.size() > 0) {
        bind(encoder, {.array = &x, .is_pool = true}, kOrderingIndex);
      }
    }
    encoder.set_bytes(launch.args.data(), int(launch.args.size()), count);
    if (grid.threadgroup_bytes > 0) {
      // Metal takes only multiples of 16.
      encoder.set_threadgroup_memory_length((grid.threadgroup_bytes + 15) / 16 * 16, 0);
    }
    encoder.dispatch_threadgroups(as_mtl_size(grid.threadgroups), as_mtl_size(grid.threads));
    if (grid.threadgroup_bytes > 0) {
      // MLX's kernels share this encoder and set no length, so ours would stay set for them.
      encoder.set_threadgroup_memory_length(0, 0);
    }
  }

 private:
  MetalShaders shaders_;
};

}  // namespace

Backend* create_metal_backend(const char* shaders) { return new MetalBackend(shaders); }

}  // namespace mlx_fused
