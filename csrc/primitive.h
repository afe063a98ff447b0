#pragma once

#include <vector>

#include "csrc/backend/backend.h"
#include "mlx/primitives.h"

namespace mlx_fused {

using Arrays = std::vector<mx::array>;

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
};

}  // namespace mlx_fused
