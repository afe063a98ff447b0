#include "csrc/mlx_compat/rms_norm.h"

#include "csrc/mlx_compat/graph.h"
#include "mlx/fast.h"
#include "mlx/fast_primitives.h"

namespace mlx_fused {
namespace {

const mx::array* input_of(const mx::array* x, std::string_view name, size_t index = 0) {
  return x && is_pending(*x) && is_named(*x, name) ? &x->inputs()[index] : nullptr;
}

// A loose match of the CPU's nodes, which only finds what the arguments would have been.
std::optional<RmsNorm> guess(const mx::array& result) {
  const mx::array* weight = input_of(input_of(&result, "Multiply", 1), "Broadcast");
  weight = weight && weight->ndim() == 1 ? weight : nullptr;
  const mx::array* scaled = weight ? &result.inputs()[0] : &result;
  const bool is_widened = result.dtype() != mx::float32;
  scaled = is_widened ? input_of(scaled, "AsType") : scaled;
  const mx::array* x = input_of(scaled, "Multiply");
  x = is_widened ? input_of(x, "AsType") : x;
  const mx::array* sum = input_of(input_of(input_of(scaled, "Multiply", 1), "Broadcast"), "Rsqrt");
  const mx::array* last = input_of(sum, "Add", 1);
  const std::optional<float> eps = last ? broadcast_constant(*last) : std::nullopt;
  if (!x || !eps || x->ndim() == 0 || x->dtype() != result.dtype() ||
      (weight && weight->shape(0) != x->shape(-1))) {
    return std::nullopt;
  }
  return RmsNorm{
      *x, weight ? std::optional(*weight) : std::nullopt, *eps, result.primitive().stream()};
}

}  // namespace

std::optional<RmsNorm> match_rms_norm(const mx::array& result) {
  if (const mx::array* weight = input_of(&result, "RMSNorm", 1)) {
    const float eps = static_cast<const mx::fast::RMSNorm&>(result.primitive()).state().second;
    return RmsNorm{
        result.inputs()[0], weight->ndim() ? std::optional(*weight) : std::nullopt, eps,
        result.primitive().stream()};
  }
  // With those arguments the stock op builds the pattern, which has to match exactly.
  const std::optional<RmsNorm> norm = guess(result);
  const bool matches = norm &&
      same_graph(result, mx::fast::rms_norm(norm->input, norm->weight, norm->eps, norm->stream));
  return matches ? norm : std::nullopt;
}

}  // namespace mlx_fused
