// What the CUDA back end needs beyond the plain use of MLX's encoder.
#pragma once

#include "mlx/backend/cuda/device.h"
#include "mlx/primitives.h"
#include "mlx/version.h"

namespace mlx_fused {

namespace mx = mlx::core;

// allocator::malloc gives managed memory, and MLX does not export its allocator of device memory.
// A unary primitive calls it for `out`, and then launches nothing if its input is empty.
inline void allocate_device_memory(mx::array& out, mx::Stream stream) {
  static const auto& nothing = *[] {
    auto* inputs = new std::vector<mx::array>(1, mx::array({0}, mx::float32, nullptr, {}));
    // Marked as not contiguous, so that the output is sized by its own shape.
    (*inputs)[0].set_data(mx::allocator::malloc(0), 0, {1}, mx::array::Flags{false, false, false});
    return inputs;
  }();
  if (!out.has_primitive()) {
    // The primitive takes its stream from the output's own, and scratch memory has none.
    mx::array stand_in(out.shape(), out.dtype(), std::make_shared<mx::Exp>(stream), {});
    allocate_device_memory(stand_in, stream);
    return out.copy_shared_buffer(stand_in);
  }
  mx::Exp(stream).eval_gpu(nothing, out);
  if (!out.data_shared_ptr() || out.buffer_size() < out.nbytes()) {
    throw std::runtime_error("[mlx_fused] This version of MLX did not allocate an output.");
  }
}

#if MLX_VERSION_NUMERIC >= 32004

// Orders the next kernel after the last writer of `x`, which MLX does for an output too. Declaring
// a pool as an input as well would count its whole size towards the point at which MLX ends a
// graph.
inline void declare(mx::cu::CommandEncoder& encoder, const mx::array& x, bool written) {
  if (written) {
    encoder.set_output_array(x);
  } else {
    encoder.set_input_array(x);
  }
}

using mx::cu::get_command_encoder;

#else

// Before 0.32.4, MLX does not export the methods that add a kernel to its graph. So a launch waits
// for all that MLX has encoded, and then goes straight to the stream, ahead of MLX's next graph.
class DirectEncoder {
 public:
  explicit DirectEncoder(mx::Stream stream) : encoder_(mx::cu::get_command_encoder(stream)) {
    mx::synchronize(stream);
  }

  void add_temporary(const mx::array& x) { encoder_.add_temporary(x); }

  void add_kernel_node_raw(
      CUfunction function, dim3 grid, dim3 block, dim3, uint32_t shared_bytes, void** parameters) {
    const CUresult error = cuLaunchKernel(
        function, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes,
        encoder_.stream(), parameters, nullptr);
    if (error != CUDA_SUCCESS) {
      throw std::runtime_error(
          "[mlx_fused] A CUDA kernel failed to launch, with error " + std::to_string(error) + ".");
    }
  }

 private:
  mx::cu::CommandEncoder& encoder_;
};

// The wait has made MLX let go of what it held for this launch, such as scratch memory.
inline void declare(DirectEncoder& encoder, const mx::array& x, bool) { encoder.add_temporary(x); }

inline DirectEncoder get_command_encoder(mx::Stream stream) { return DirectEncoder(stream); }

#endif

}  // namespace mlx_fused
