#include "csrc/ops/moe/plan.h"

#include "csrc/core/planning.h"

namespace mlx_fused::moe {

MoePlan<SiluArgs> plan_silu_mul(const SiluArrays& arrays, const Backend& backend) {
  const mx::array& gate = *arrays[kGate];
  const mx::array& up = *arrays[kUp];
  const uint32_t chunk = width_of(gate);
  // The innermost merged axis is the row, so contiguous inputs are one long row.
  const AxisList axes =
      merge_axes(gate.shape(), gate.ndim(), {gate.strides().data(), up.strides().data()});
  const Axis row = axes.empty() ? Axis{divisor(1), 0, {}} : axes[0];

  MoePlan<SiluArgs> plan = {};
  SiluArgs& args = plan.args;
  args.width = row.size.value;
  args.chunks = divisor(ceil_div(args.width, chunk));
  args.items = uint32_t(gate.size() / args.width) * args.chunks.value;
  args.gate_feature = row.strides[kGate];
  args.up_feature = row.strides[kUp];
  args.rows = to_axes(axes, 1);

  Alignment alignment(backend);
  alignment.add_feature_stride(args.gate_feature);
  alignment.add_feature_stride(args.up_feature);
  for (const mx::array* x : arrays) {
    alignment.add(backend.address(*x));
  }
  for (size_t i = 1; i < axes.size(); ++i) {
    alignment.add((axes[i].strides[kGate] | axes[i].strides[kUp] | args.width) * gate.itemsize());
  }
  plan.options.access = alignment.access();
  plan.grid = {.threadgroups = {ceil_div(args.items, kMaxThreads)}, .threads = {kMaxThreads}};
  plan.units = args.items;
  return plan;
}

MoePlan<SumArgs> plan_weighted_sum(const SumArrays& arrays, float eps, const Backend& backend) {
  const mx::array& experts = *arrays[kExperts];
  const mx::array* residual = arrays[kResidual];
  const uint32_t chunk = width_of(experts);

  MoePlan<SumArgs> plan = {};
  SumArgs& args = plan.args;
  const bool is_weighted = arrays[kRouting] != nullptr;
  args.experts = is_weighted ? experts.shape(-2) : 1;
  args.width = experts.shape(-1);
  args.has_residual = residual != nullptr;
  args.norm_eps = eps;
  args.expert_stride = is_weighted ? experts.strides(-2) : 0;
  args.expert_feature = experts.strides(-1);
  args.residual_feature = residual ? residual->strides(-1) : 0;
  args.routing = weights_of(arrays[kRouting]);
  args.norm = weights_of(arrays[kNormWeight]);
  args.tokens = to_axes(merge_axes(
      experts.shape(), experts.ndim() - 1 - is_weighted,
      {strides_of(&experts), strides_of(arrays[kRouting]), strides_of(residual)}));

  plan.options.norm = arrays[kNormWeight] != nullptr;
  Alignment alignment(backend);
  for (SumBuffer buffer : {kExperts, kResidual, kNormWeight, kSum, kNormed}) {
    alignment.add_rows(arrays[buffer]);
  }
  plan.options.access = alignment.access();

  // The threads depend on the width alone, and so does the order of the norm's sum.
  const uint32_t chunks = ceil_div(args.width, chunk);
  args.threads = threads_for(chunks);
  args.tiles = divisor(plan.options.norm ? 1 : ceil_div(chunks, kMaxThreads));
  plan.units = uint32_t(arrays[kSum]->size() / args.width);
  const uint32_t partial_sums = plan.options.norm ? args.threads / kSimdWidth : 0;
  plan.grid = {
      .threadgroups = {plan.units * args.tiles.value},
      .threads = {args.threads},
      .threadgroup_bytes = uint32_t(partial_sums * sizeof(float))};
  return plan;
}

}  // namespace mlx_fused::moe
