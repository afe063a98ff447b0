// How MLX links the outputs of a primitive, and when it lets one take over an input's buffer.
#pragma once

#include <vector>

#include "mlx/ops.h"
#include "mlx/primitives.h"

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

// Turns pending arrays into the first outputs of the node that has `outputs`. Their handles, and
// the nodes that use them, then lead to that node. Each brings all of its siblings, or has none.
inline void become_outputs(const Arrays& arrays, Arrays outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i].set_siblings({}, 0);
    if (i < arrays.size()) {
      mx::array old = arrays[i];
      old.primitive_ptr() = std::move(outputs[i].primitive_ptr());
      old.inputs() = std::move(outputs[i].inputs());
      outputs[i] = std::move(old);
    }
  }
  as_siblings(std::move(outputs));
}

inline const std::shared_ptr<void>& handle_of(const mx::array& x) {
  static_assert(sizeof(mx::array) == sizeof(std::shared_ptr<void>), "an array is only a handle");
  return reinterpret_cast<const std::shared_ptr<void>&>(x);
}

// The handles of `x`, in Python, in C++ and among the inputs and siblings of nodes.
inline long holders_of(const mx::array& x) { return handle_of(x).use_count(); }

// While it lasts, no other array gets the id of `x`. It keeps neither the array nor its buffer.
inline std::weak_ptr<void> weak_handle(const mx::array& x) { return handle_of(x); }

// An empty array whose buffer keeps `held` alive.
inline mx::array keeper_of(std::shared_ptr<void> held) {
  const mx::allocator::Buffer none(nullptr);
  const auto let_go = [held](mx::allocator::Buffer) {};
  // Later releases join the buffer and its deleter in one argument.
  return [&]<typename Array>(Array keeper) {
    if constexpr (requires { keeper.set_data(none, let_go); }) {
      keeper.set_data(none, let_go);
    } else {
      keeper.set_data(typename Array::Data(none, let_go));
    }
    return keeper;
  }(mx::array({0}, mx::uint8, nullptr, {}));
}

// If the caller's is the last handle of a pending node, lets go of the node's inputs. To free a
// node MLX builds a hash map of its inputs, which costs more than making the node did.
inline bool release_if_dropped(mx::array& node) {
  const bool is_dropped = holders_of(node) == 1;
  if (is_dropped) {
    node.inputs().clear();
  }
  return is_dropped;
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

// While `out` is being evaluated, gives it a row-contiguous copy of `x`. MLX does not export its
// copies, but the primitive of mx::full makes one, and of any strides if it is told of gaps.
inline void copy_to_new_buffer(const mx::array& x, mx::array& out) {
  const mx::Stream stream = out.primitive().stream();
  Arrays inputs = {mx::array(x.shape(), x.dtype(), nullptr, {})};
  inputs[0].copy_shared_buffer(x, x.strides(), {false, false, false}, x.data_size());
  const mx::array full = mx::full(x.shape(), inputs[0], stream);
  Arrays outputs = {out};
  if (stream.device == mx::Device::cpu) {
    full.primitive().eval_cpu(inputs, outputs);
  } else {
    full.primitive().eval_gpu(inputs, outputs);
  }
}

}  // namespace mlx_fused
