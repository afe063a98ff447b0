#pragma once

#include "csrc/backend/backend.h"
#include "csrc/mlx_compat/buffers.h"
#include "mlx/primitives.h"

namespace mlx_fused {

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
      out.copy_shared_buffer(input, out.strides(), {true, true, false}, out.size());
    } else {
      backend.allocate(out, stream());
    }
  }
};

// Adds a node to the graph. `dtypes` has one for each shape that the primitive gives, or more.
inline Arrays outputs_of(
    const std::shared_ptr<mx::Primitive>& primitive,
    const Arrays& inputs,
    std::initializer_list<mx::Dtype> dtypes) {
  Arrays outputs;
  outputs.reserve(dtypes.size());
  for (mx::Shape& shape : primitive->output_shapes(inputs)) {
    outputs.emplace_back(std::move(shape), dtypes.begin()[outputs.size()], primitive, inputs);
  }
  return as_siblings(std::move(outputs));
}

}  // namespace mlx_fused
