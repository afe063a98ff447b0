#include "csrc/ops/router/op.h"

#include "csrc/core/checks.h"
#include "csrc/core/planning.h"

namespace mlx_fused::router {
namespace {

constexpr const char* kOp = "route";
constexpr int kLog2MaxLogits = 31;

static_assert(sizeof(Buffers) == kBuffers * sizeof(void*));

class Route : public WithOperands<kIndices, Settings> {
 public:
  using WithOperands::WithOperands;

  DEFINE_NAME(Route)

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    const Inputs arrays = operands_of(inputs);
    const mx::array& logits = *arrays[kLogits];
    check_floating(kOp, "logits", logits);
    const int experts = logits.ndim() ? logits.shape(-1) : 0;
    if (experts < 1 || experts > int(kMaxExperts)) {
      refuse(
          kOp, "logits must have a last axis of 1 to ", int(kMaxExperts),
          " experts, but got shape ", logits.shape());
    }
    check_max_rank(kOp, "logits", logits, kMaxAxes + 1);
    check_size(kOp, "logits", logits.shape(), kLog2MaxLogits);
    constexpr const char* kNames[] = {"logits", "logit_bias", "bias", "expert_scale"};
    for (const Buffer vector : {kLogitBias, kBias, kExpertScale}) {
      if (const mx::array* x = arrays[vector]) {
        check_floating(kOp, kNames[vector], *x);
        check_shape(kOp, kNames[vector], *x, {experts}, "one for each expert");
      }
    }
    const Settings& s = settings_;
    checked_count(kOp, "groups", s.groups, 1, kMaxGroups);
    if (experts % s.groups) {
      refuse(kOp, "groups must divide the ", experts, " experts, but got ", s.groups);
    }
    checked_count(kOp, "top_groups", s.top_groups, 1, s.groups);
    if (s.groups > 1) {
      checked_count(kOp, "group_top", s.group_top, 1, std::min(experts / s.groups, 2u));
    }
    checked_count(kOp, "top_k", s.top_k, 1, experts / s.groups * s.top_groups);
    mx::Shape shape = logits.shape();
    shape.back() = int(s.top_k);
    return {shape, shape};
  }

 private:
  void evaluate(Backend& backend, const Arrays& inputs, Arrays& outputs) override {
    const Inputs arrays = operands_of(inputs);
    std::array<Binding, kBuffers> bindings;
    for (size_t i = 0; i < kBuffers; ++i) {
      if (i >= kIndices) {
        backend.allocate(outputs[i - kIndices], stream());
      }
      bindings[i] = binding(i < kIndices ? arrays[i] : &outputs[i - kIndices], i >= kIndices);
    }
    const mx::array& logits = *arrays[kLogits];
    if (logits.size() == 0) {
      return;
    }
    const Args args = {
        .settings = settings_,
        .experts = uint32_t(logits.shape(-1)),
        .unused = 0,
        .logits = float_array(&logits),
        .logit_bias = float_array(arrays[kLogitBias]),
        .bias = float_array(arrays[kBias]),
        .expert_scale = float_array(arrays[kExpertScale]),
        .tokens = to_axes(merge_axes(logits.shape(), logits.ndim() - 1, {strides_of(&logits)}))};
    const uint32_t tokens = uint32_t(logits.size() / args.experts);
    // An exponential takes the CPU about as long as moving this much.
    constexpr size_t kBytesPerLogit = 64;
    backend.launch(
        {.family = "router",
         .kernel = "route",
         .args = bytes_of(args),
         .bindings = bindings,
         .grid =
             {.threadgroups = {tokens},
              .threads = {threads_for(args.experts)},
              .threadgroup_bytes = 2 * args.experts * uint32_t(sizeof(uint32_t))},
         .work = {.units = tokens, .bytes = logits.size() * kBytesPerLogit}},
        stream());
  }
};

}  // namespace

Arrays route(const Inputs& inputs, const Settings& settings, mx::Stream stream) {
  const auto primitive = std::make_shared<Route>(stream, kOp, inputs, settings);
  return outputs_of(primitive, Route::inputs_of(inputs), {mx::uint32, mx::float32});
}

}  // namespace mlx_fused::router
