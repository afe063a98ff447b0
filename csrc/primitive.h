#pragma once

#include <vector>

#include "csrc/backend/backend.h"
#include "mlx/primitives.h"

namespace mlx_fused {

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

// A primitive that evaluates in the same way on every back end: it plans, then launches.
class FusedPrimitive : public mx::Primitive {
 public:
  // A missing back end is reported here, at the call, and not when the graph is evaluated.
  explicit FusedPrimitive(mx::Stream stream) : Primitive(stream) { backend_for(stream.device); }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) final {
    evaluate(backend_for(device()), inputs, outputs);
  }

  void eval_gpu(const Arrays& inputs, Arrays& outputs) final {
    evaluate(backend_for(device()), inputs, outputs);
  }

 protected:
  virtual void evaluate(Backend& backend, const Arrays& inputs, Arrays& outputs) = 0;

  // Gives `out` the buffer of `input` if nothing else can read that any more, or else a new one.
  // The kernel has to read each element before it writes the same one.
  void reuse_or_allocate(
      Backend& backend,
      const mx::array& input,
      const Arrays& inputs,
      mx::array& out,
      Arrays& outputs) {
    if (input.flags().row_contiguous && is_last_use(input, inputs, outputs)) {
      out.copy_shared_buffer(input);
    } else {
      backend.allocate(out, stream());
    }
  }

 private:
  // Every output holds its own list of the inputs, so with several outputs MLX never finds an input
  // donatable. Here the other lists let go of it for the length of the question.
  static bool is_last_use(const mx::array& input, const Arrays& inputs, Arrays& outputs) {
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
};

}  // namespace mlx_fused
