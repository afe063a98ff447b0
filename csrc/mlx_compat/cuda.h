// What the CUDA back end needs beyond the plain use of MLX's encoder.
#pragma once

#include "mlx/backend/cuda/device.h"
#include "mlx/primitives.h"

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

}  // namespace mlx_fused
