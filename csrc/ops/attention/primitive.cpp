#include "csrc/ops/attention/primitive.h"

#include "csrc/backend/scratch.h"
#include "csrc/core/forward_only.h"
#include "csrc/core/heads.h"
#include "csrc/core/planning.h"
#include "csrc/ops/attention/plan.h"

namespace mlx_fused::attention {
namespace {

static_assert(kBuffers <= kMaxBindings);
static_assert(sizeof(Buffers<Float32>) == kBuffers * sizeof(void*));

using Views = std::array<std::optional<mx::array>, 3>;

void drop_token_axes(Operands& arrays, Views& views) {
  auto view = views.begin();
  for (const Buffer which : {kQ, kQv, kOut}) {
    if (arrays[which]) {
      arrays[which] = &(view++)->emplace(without_token_axis(*arrays[which]));
    }
  }
}

// Inputs: the call's arrays, in the order of Buffer.
class PagedAttention : public ForwardOnly<FusedPrimitive> {
 public:
  PagedAttention(mx::Stream stream, const Call& call, uint32_t present)
      : ForwardOnly(stream, kOp, "is for inference"), call_(call), present_(present) {}

  DEFINE_NAME(PagedAttention)

  bool is_equivalent(const mx::Primitive& other) const override {
    const auto& attention = static_cast<const PagedAttention&>(other);
    return call_ == attention.call_ && present_ == attention.present_;
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    Operands arrays = by_buffer(inputs);
    Views views;
    if (call_.has_token_axis) {
      drop_token_axes(arrays, views);
    }
    const mx::Shape shape = check_call(call_, arrays);
    std::vector shapes = {
        call_.has_token_axis ? mx::Shape{shape[0], shape[1], 1, shape[2]} : shape};
    if (call_.returns_lse) {
      shapes.push_back({shapes[0][0], shapes[0][1]});
    }
    return shapes;
  }

 private:
  Operands by_buffer(const Arrays& inputs) const {
    Operands arrays = {};
    const mx::array* next = inputs.data();
    for (uint32_t i = 0; i < kOut; ++i) {
      arrays[i] = present_ & 1u << i ? next++ : nullptr;
    }
    return arrays;
  }

  void evaluate(Backend& backend, const Arrays& inputs, Arrays& outputs) override {
    Operands arrays = by_buffer(inputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      backend.allocate(outputs[i], stream());
      arrays[kOut + i] = &outputs[i];
    }
    if (outputs[0].size() == 0) {
      return;
    }
    Views views;
    if (call_.has_token_axis) {
      drop_token_axes(arrays, views);
    }
    Plan plan = plan_attention(call_, arrays, backend);
    std::optional<mx::array> partials;
    if (plan.slots > 0) {
      const mx::Shape shape = {
          int(plan.slots), outputs[0].shape(1), int(plan.args.splitting.pitch)};
      arrays[kPartials] = &partials.emplace(scratch(backend, shape, mx::float32, stream()));
    }
    std::array<Binding, kBuffers> bindings;
    for (uint32_t i = 0; i < kBuffers; ++i) {
      bindings[i] = binding(arrays[i], i >= kOut, i >= kKPool && i < kOut);
    }
    for (const Pass& pass : plan.passes) {
      plan.args.partition = pass.partition;
      backend.launch(
          {.family = "attention",
           .kernel = pass.kernel,
           .type = element_type_of(outputs[0]),
           .constants = constants_of(plan.options),
           .args = bytes_of(plan.args),
           .bindings = bindings,
           .grid = pass.grid,
           .work = pass.work},
          stream());
    }
  }

  Call call_;
  uint32_t present_;  // Bit i is set if the call has Buffer i.
};

}  // namespace

Arrays paged_attention(const Call& call, const Operands& arrays, mx::Stream stream) {
  Arrays inputs;
  inputs.reserve(kOut);
  uint32_t present = 0;
  for (uint32_t i = 0; i < kOut; ++i) {
    if (arrays[i]) {
      inputs.push_back(*arrays[i]);
      present |= 1u << i;
    }
  }
  auto primitive = std::make_shared<PagedAttention>(stream, call, present);
  Arrays outputs;
  for (mx::Shape& shape : primitive->output_shapes(inputs)) {
    const mx::Dtype dtype = outputs.empty() ? arrays[kQ]->dtype() : mx::float32;
    outputs.emplace_back(std::move(shape), dtype, primitive, inputs);
  }
  return as_siblings(std::move(outputs));
}

Arrays paged_attention(const Call& call, Operands arrays, const Recent& recent, mx::Stream stream) {
  Call newest = call;
  newest.window = std::min<int64_t>(call.window.value_or(INT64_MAX), kRecentKeys + 1);
  newest.returns_lse = true;
  newest.heads_first = false;
  newest.v_bits = newest.v_group_size = std::nullopt;
  Operands own = {};
  for (const Buffer shared : {kCuSeqlens, kQ, kQv}) {
    own[shared] = arrays[shared];
  }
  own[kKvLens] = &recent.indices.lengths;
  own[kKvStarts] = &recent.indices.starts;
  own[kBlockTable] = &recent.indices.table;
  own[kKPool] = &recent.k;
  own[kVPool] = &recent.v;
  const Arrays prior = paged_attention(newest, own, stream);
  arrays[kKvEnds] = &recent.ends;
  arrays[kPrior] = &prior[0];
  arrays[kPriorLse] = &prior[1];
  return paged_attention(call, arrays, stream);
}

}  // namespace mlx_fused::attention
