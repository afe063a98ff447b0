// Reads the node of mx::quantized_matmul, and builds another with its settings.
#pragma once

#include "csrc/mlx_compat/graph.h"
#include "mlx/ops.h"

namespace mlx_fused {

inline std::tuple<int, int, mx::QuantizationMode, bool> quantization_of(const mx::array& product) {
  return static_cast<const mx::QuantizedMatmul&>(product.primitive()).state();
}

// A product with one input more would have a global scale.
inline bool is_quantized_product(const mx::array& x) {
  return is_pending(x) && is_named(x, "QuantizedMatmul") &&
      x.inputs().size() ==
      (std::get<2>(quantization_of(x)) == mx::QuantizationMode::Affine ? 4 : 3);
}

// `in` has the order of the product's own inputs: x, the weights, the scales and any biases.
inline mx::array quantized_product_as(
    const mx::array& product, const std::vector<mx::array>& in, bool transposes, mx::Stream s) {
  using enum mx::QuantizationMode;
  const auto [group_size, bits, mode, transpose] = quantization_of(product);
  const char* name = mode == Affine ? "affine"
      : mode == Mxfp4               ? "mxfp4"
      : mode == Mxfp8               ? "mxfp8"
                                    : "nvfp4";
  const auto biases = mode == Affine ? std::optional(in[3]) : std::nullopt;
  return mx::quantized_matmul(
      in[0], in[1], in[2], biases, transpose != transposes, group_size, bits, name, s);
}

}  // namespace mlx_fused
