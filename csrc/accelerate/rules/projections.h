// Reads a linear layer, or one that picks an expert for each row, out of its result.
#pragma once

#include "csrc/accelerate/rules/formulas.h"
#include "csrc/ops/experts/op.h"

namespace mlx_fused {

inline bool is_gathered_product(const Term& x) { return x.is("GatherQMM") || x.is("GatherMM"); }

// A projection as one of the numbers that `refusal` takes. Zero if there is none.
inline int code_of_projection(const experts::Inputs& inputs, uint32_t projection) {
  using namespace experts;
  if (!inputs[place_of(projection)]) {
    return 0;
  }
  const Layout layout = layout_of(inputs, projection);
  return 1 + (inputs[place_of(projection, kBias)] != nullptr) +
      2 * (layout.format + 16 * layout.group_size);
}

struct ProjectionMatch {
  Operands<experts::kParts> parts = {};
  Term input;    // A whole of its own.
  Term indices;  // Only of experts.
  size_t width = 0;
  size_t input_width = 0;

  // `y` has `rows` rows, and the input one for every `share` of those.
  bool read_routed(const Term& y, size_t rows, size_t share) {
    const auto with_bias = [&](const Term& product, const Term& bias) {
      if (!read_gathered(product, rows, share) || !bias.spans(rows * width)) {
        return false;
      }
      const auto taken = match_rows_taken(bias, rows, width);
      return taken && taken->second == indices &&
          (parts[experts::kBias] = taken->first.native(parts[experts::kWeight]->shape(0) * width));
    };
    return y.is_either_way("Add", with_bias) || read_gathered(y, rows, share);
  }

  bool read_shared(const Term& y, size_t rows) {
    const auto with_bias = [&](const Term& product, const Term& bias) {
      return read_dense(product, rows) && !parts[experts::kBias] &&
          (parts[experts::kBias] = bias.native(width));
    };
    return y.is_either_way("Add", with_bias) || read_dense(y, rows);
  }

  bool read_dense(const Term& y, size_t rows) {
    static const std::vector kSwapped = {1, 0};
    parts = {};
    if (y.is("QuantizedMatmul")) {
      return read_quantized<mx::QuantizedMatmul>(y, 0) && read_sizes(y, rows, 2);
    }
    if (!(y.is("Matmul") || y.is("AddMM")) || !read_plain(y, kSwapped) || !read_sizes(y, rows, 2)) {
      return false;
    }
    return y.is("Matmul") ||
        (y.state<mx::AddMM>() == std::pair(1.0f, 1.0f) &&
         (parts[experts::kBias] = y.input(2).native(width)));
  }

 private:
  // `others` are the inputs that follow the weights.
  template <typename Primitive>
  bool read_quantized(const Term& y, size_t others) {
    const auto state = y.state<Primitive>();
    const size_t count = std::get<2>(state) == mx::QuantizationMode::Affine ? 3 : 2;
    const Arrays& inputs = y.node().inputs();
    // One input more is nvfp4's global scale.
    if (!std::get<3>(state) || inputs.size() != 1 + count + others) {
      return false;
    }
    for (size_t i = 0; i < count; ++i) {
      parts[i] = &inputs[1 + i];
    }
    return true;
  }

  bool read_plain(const Term& y, const std::vector<int>& swapped) {
    const mx::array& weight = y.node().inputs()[1];
    return is_pending_transpose(weight, swapped) && (parts[experts::kWeight] = &weight.inputs()[0]);
  }

  bool read_sizes(const Term& y, size_t rows, size_t rank) {
    input = y.input(0);
    width = y.node().shape(-1);
    input_width = y.node().inputs()[0].shape(-1);
    return parts[experts::kWeight]->ndim() == rank && y.spans(rows * width);
  }

  bool read_gathered(const Term& y, size_t rows, size_t share) {
    static const std::vector kSwapped = {0, 2, 1};
    parts = {};
    if (!is_gathered_product(y) || y.node().shape(-2) != 1 ||
        !(y.is("GatherQMM") ? read_quantized<mx::GatherQMM>(y, 2) : read_plain(y, kSwapped)) ||
        !read_sizes(y, rows, 3)) {
      return false;
    }
    const size_t count = y.node().inputs().size(), own_rows = rows / share;
    const Term order = y.input(count - 2);
    indices = y.input(count - 1);
    return order.is("Arange") && order.spans(own_rows, share) && indices.spans(rows) &&
        order.state<mx::Arange>() == std::tuple(0.0, double(own_rows), 1.0) &&
        y.node().inputs()[0].size() == own_rows * input_width;
  }
};

}  // namespace mlx_fused
