#pragma once

#include "csrc/core/batching.h"
#include "csrc/core/primitive.h"
#include "mlx/transforms.h"

namespace mlx_fused {

// A primitive whose derivatives MLX works out from its formula. Only derivatives use the formula:
// the primitive's own outputs always come from its kernel.
class Differentiable : public FusedPrimitive {
 public:
  using FusedPrimitive::FusedPrimitive;

  Arrays jvp(const Arrays& primals, const Arrays& tangents, const std::vector<int>& argnums) final {
    return mx::jvp(formula_of(primals, argnums), pick(primals, argnums), tangents).second;
  }

  Arrays vjp(
      const Arrays& primals,
      const Arrays& cotangents,
      const std::vector<int>& argnums,
      const Arrays&) final {
    return mx::vjp(formula_of(primals, argnums), pick(primals, argnums), cotangents).second;
  }

 protected:
  // The outputs in stock ops, from float32 inputs.
  virtual Arrays formula(const Arrays& inputs) = 0;

 private:
  static Arrays pick(const Arrays& primals, const std::vector<int>& argnums) {
    Arrays picked;
    for (int i : argnums) {
      picked.push_back(primals[i]);
    }
    return picked;
  }

  std::function<Arrays(const Arrays&)> formula_of(
      const Arrays& primals, const std::vector<int>& argnums) {
    return [this, &primals, &argnums](const Arrays& varied) {
      Arrays inputs = primals;
      for (size_t i = 0; i < argnums.size(); ++i) {
        inputs[argnums[i]] = varied[i];
      }
      for (mx::array& x : inputs) {
        x = mx::astype(x, mx::float32, stream());
      }
      Arrays outputs = formula(inputs);
      for (mx::array& x : outputs) {
        x = mx::astype(x, primals[0].dtype(), stream());
      }
      return outputs;
    };
  }
};

}  // namespace mlx_fused
