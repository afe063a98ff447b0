// Makes the sequences of a batch the rows of one product, where each head has quantized weights of
// its own, as in MLA.
//
// MLX repeats those weights for each sequence. Its CUDA back end takes any weights that repeat for
// one matrix, and so multiplies every head by the first head's. A Mac keeps stock's graph.
#include "csrc/accelerate/step.h"
#include "csrc/mlx_compat/quantized.h"
#include "mlx/backend/metal/metal.h"

namespace mlx_fused {
namespace {

// The weights, scales or biases of one sequence, as (heads, rows, columns).
std::optional<mx::array> of_one_sequence(const mx::array& part, mx::Stream s) {
  const mx::Shape shape(part.shape().begin() + 1, part.shape().end());
  const bool repeats = is_pending(part) && is_named(part, "Broadcast") &&
      part.inputs()[0].size() * part.shape(0) == part.size() &&
      (part.inputs()[0].ndim() == 3 || part.inputs()[0].shape(0) == 1);
  return repeats ? std::optional(mx::reshape(part.inputs()[0], shape, s)) : std::nullopt;
}

void fold(Step& step, Graph& graph, const mx::array& product) {
  if (product.ndim() != 4 || product.size() == 0 || !is_quantized_product(product) ||
      product.inputs()[1].ndim() != 4 || product.shape(1) == 1) {
    return;
  }
  // The trial has one sequence, and has to show that the model's batches need this rule.
  step.applied(kHeadProducts);
  if (product.shape(0) == 1) {
    return;
  }
  const mx::array& x = product.inputs()[0];
  const mx::Stream s = product.primitive().stream();
  const int sequences = x.shape(0), heads = x.shape(1), tokens = x.shape(2);
  Arrays inputs = {mx::reshape(mx::swapaxes(x, 0, 1, s), {heads, sequences * tokens, -1}, s)};
  for (size_t i = 1; i < product.inputs().size(); ++i) {
    const std::optional<mx::array> part = of_one_sequence(product.inputs()[i], s);
    if (!part) {
      return;
    }
    inputs.push_back(*part);
  }
  const mx::array rows = quantized_product_as(product, inputs, false, s);
  graph.replace(
      {product}, {mx::swapaxes(mx::reshape(rows, {heads, sequences, tokens, -1}, s), 0, 1, s)});
}

void rewrite(Step& step, Graph& graph) {
  if (!mx::metal::is_available()) {
    graph.visit_backwards([&](const mx::array& node) { fold(step, graph, node); });
  }
}

bool suits(size_t sequences, size_t) { return sequences > 1; }

}  // namespace

const Rule kHeadProducts = {"head_products", {}, rewrite, suits};

}  // namespace mlx_fused
