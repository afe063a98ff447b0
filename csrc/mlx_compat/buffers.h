// How MLX links the outputs of a primitive, and when it lets one take over an input's buffer.
#pragma once

#include <vector>

#include "mlx/ops.h"

namespace mlx_fused {

namespace mx = mlx::core;

using Arrays = std::vector<mx::array>;

// Links the outputs of one primitive. array::make_arrays does too, with about twice the copying,
// which shows in a decoding step.
inline Arrays as_siblings(Arrays outputs) {
  for (size_t i = 0; outputs.size() > 1 && i < outputs.size(); ++i) {
    Arrays others;
    others.reserve(outputs.size() - 1);
    others.insert(others.end(), outputs.begin(), outputs.begin() + i);
    others.insert(others.end(), outputs.begin() + i + 1, outputs.end());
    outputs[i].set_siblings(std::move(others), uint16_t(i));
  }
  return outputs;
}

// Whether nothing will read `input`, one of `inputs`, after the primitive that is being evaluated.
// Every output holds its own list of the inputs, so with several outputs MLX never finds an input
// donatable. Here the other lists let go of it for the length of the question.
inline bool is_last_use(const mx::array& input, const Arrays& inputs, Arrays& outputs) {
  const size_t index = &input - inputs.data();
  const auto hold = [&](const mx::array& x) {
    for (mx::array& out : outputs) {
      if (&out.inputs() != &inputs) {
        out.inputs()[index] = x;
      }
    }
  };
  hold(inputs[index == 0 ? inputs.size() - 1 : 0]);
  const bool donatable = input.is_donatable();
  hold(input);
  return donatable;
}

// The buffer of `x` with its elements in the same order, outside the graph. If `x` has no buffer
// yet, only the shape and the dtype mean anything.
inline mx::array view_of(const mx::array& x, mx::Shape shape, const mx::Strides& strides) {
  mx::array view(std::move(shape), x.dtype(), nullptr, {});
  if (x.data_shared_ptr()) {
    view.copy_shared_buffer(
        x, strides, {x.flags().contiguous, x.flags().row_contiguous, false}, x.data_size());
  }
  return view;
}

// On CUDA, MLX keeps buffers of up to this size in the host's memory, where each read by a kernel
// takes microseconds.
constexpr size_t kTinyBytes = 8;

// Whether the host can read `x` at once, and had better.
inline bool is_tiny_and_known(const mx::array& x) {
  return x.status() == mx::array::available && x.size() > 0 && x.nbytes() <= kTinyBytes &&
      x.buffer_size() <= kTinyBytes;
}

// A lazy copy that nothing else shares. On the CPU it takes the buffer over if nothing else refers
// to it. mx::copy would share the buffer, and mx::full alone would keep a broadcast's strides.
inline mx::array private_copy(const mx::array& x, mx::Stream stream) {
  const bool dense = x.status() != mx::array::unscheduled && x.flags().row_contiguous;
  return mx::full(x.shape(), dense ? x : mx::contiguous(x, false, stream), stream);
}

}  // namespace mlx_fused
