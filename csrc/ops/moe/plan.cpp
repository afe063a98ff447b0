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
  args.experts = experts.shape(-2);
  args.width = experts.shape(-1);
  args.has_residual = residual != nullptr;
  args.norm_eps = eps;
  args.expert_stride = experts.strides(-2);
  args.expert_feature = experts.strides(-1);
  args.residual_feature = residual ? residual->strides(-1) : 0;
  args.routing = weights_of(arrays[kRouting]);
  args.norm = weights_of(arrays[kNormWeight]);
  args.tokens = to_axes(merge_axes(
      experts.shape(), experts.ndim() - 2,
      {experts.strides().data(), arrays[kRouting]->strides().data(),
       residual ? residual->strides().data() : nullptr}));

  plan.options.norm = arrays[kNormWeight] != nullptr;
  Alignment alignment(backend);
  for (SumBuffer buffer : {kExperts, kResidual, kNormWeight, kSum, kNormed}) {
    alignment.add_rows(arrays[buffer]);
  }
  plan.options.access = alignment.access();

  // A row is covered in passes of equal length, by whole SIMD groups. That depends on the width
  // alone, and so does the order of the norm's sum.
  const uint32_t chunks = ceil_div(args.width, chunk);
  const uint32_t passes = ceil_div(chunks, kMaxThreads);
  args.threads = ceil_div(ceil_div(chunks, passes), kSimdWidth) * kSimdWidth;
  args.tiles = divisor(plan.options.norm ? 1 : passes);
  plan.units = uint32_t(arrays[kSum]->size() / args.width);
  const uint32_t partial_sums = plan.options.norm ? args.threads / kSimdWidth : 0;
  plan.grid = {
      .threadgroups = {plan.units * args.tiles.value},
      .threads = {args.threads},
      .threadgroup_bytes = uint32_t(partial_sums * sizeof(float))};
  return plan;
}

}  // namespace mlx_fused::moe
