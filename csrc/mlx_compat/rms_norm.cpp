#include "csrc/mlx_compat/rms_norm.h"

#include <algorithm>
#include <cstring>

#include "csrc/mlx_compat/graph.h"
#include "mlx/fast.h"
#include "mlx/fast_primitives.h"

namespace mlx_fused {
namespace {

bool is_constant(const mx::array& x) { return x.ndim() == 0 && x.is_available(); }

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

bool same_graph(const mx::array& a, const mx::array& b) {
  if (a.id() == b.id()) {
    return true;
  }
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) {
    return false;
  }
  if (is_constant(a) && is_constant(b)) {
    return std::memcmp(a.data<char>(), b.data<char>(), a.nbytes()) == 0;
  }
  return is_pending(a) && is_pending(b) && is_named(a, b.primitive().name()) &&
      a.primitive().is_equivalent(b.primitive()) &&
      std::ranges::equal(a.inputs(), b.inputs(), same_graph);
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
