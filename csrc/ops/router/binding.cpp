// The Python binding of the router.
#include "csrc/core/binding.h"

#include "csrc/core/arguments.h"
#include "csrc/core/checks.h"
#include "csrc/ops/router/op.h"

namespace mlx_fused::router {
namespace {

Tuple<mx::array, mx::array> bind_route(
    Any logits,
    Any top_k,
    Any score,
    Any normalize,
    Any eps,
    Any scale,
    Any expert_scale,
    Any logit_bias,
    Any bias,
    Any groups,
    Any top_groups,
    Any group_top,
    Any dropped_score,
    Any stream) {
  constexpr const char* kOp = "route";
  const Arguments read(kOp);
  const auto count = [&](const char* name, Any value, int64_t most) {
    return checked_count(kOp, name, read.integer(name, value), 1, most);
  };
  const Inputs inputs = {
      &read.array("logits", logits), read.optional_array("logit_bias", logit_bias),
      read.optional_array("bias", bias), read.optional_array("expert_scale", expert_scale)};
  const Settings settings = {
      .top_k = count("top_k", top_k, kMaxExperts),
      .score = read.choice("score", score, {"softmax", "sigmoid", "sqrt_softplus"}),
      .groups = count("groups", groups, kMaxGroups),
      .top_groups = count("top_groups", top_groups.is_none() ? groups : top_groups, kMaxGroups),
      .group_top = count("group_top", group_top, 2),
      .later_wins = false,
      .nan_loses = false,
      .normalize = read.flag("normalize", normalize),
      .eps = checked_eps(kOp, "eps", read.real("eps", eps)),
      .least_sum = 0,
      .scale = checked_finite(kOp, "scale", read.real("scale", scale)),
      .dropped_score = dropped_score.is_none()
          ? -INFINITY
          : checked_finite(kOp, "dropped_score", read.real("dropped_score", dropped_score))};
  Results out(route(inputs, settings, read.stream(stream)));
  return out.tuple({out.array(), out.array()});
}

}  // namespace

void define_family(nb::module_& module) { define_op(module, "route", bind_route); }

}  // namespace mlx_fused::router
