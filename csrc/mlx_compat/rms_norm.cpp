#include "csrc/mlx_compat/rms_norm.h"

#include "csrc/mlx_compat/graph.h"
#include "mlx/fast.h"
#include "mlx/fast_primitives.h"

namespace mlx_fused {
namespace {

// A guess, which the caller has to confirm. On the CPU, epsilon is the last input of the last input
// and so on, seven nodes down at most.
std::optional<float> find_eps(const mx::array& result) {
  if (is_named(result, "RMSNorm")) {
    return static_cast<const mx::fast::RMSNorm&>(result.primitive()).state().second;
  }
  const mx::array* x = &result;
  for (int depth = 0; depth < 7 && is_pending(*x) && !x->inputs().empty(); ++depth) {
    x = &x->inputs().back();
  }
  return is_constant(*x) && x->dtype() == mx::float32 ? std::optional(*x->data<float>())
                                                      : std::nullopt;
}

}  // namespace

std::optional<float> match_weightless_rms_norm(const mx::array& result, const mx::array& x) {
  const std::optional<float> eps = is_pending(result) ? find_eps(result) : std::nullopt;
  if (eps &&
      same_graph(result, mx::fast::rms_norm(x, std::nullopt, *eps, result.primitive().stream()))) {
    return eps;
  }
  return std::nullopt;
}

}  // namespace mlx_fused
