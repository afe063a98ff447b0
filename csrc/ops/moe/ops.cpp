#include "csrc/ops/moe/ops.h"

#include "csrc/core/checks.h"
#include "csrc/core/differentiable.h"
#include "csrc/core/planning.h"
#include "csrc/ops/moe/plan.h"

namespace mlx_fused::moe {
namespace {

constexpr int kLog2MaxElements = 32;
constexpr int kMaxWidth = 1 << 30;

static_assert(sizeof(SiluBuffers<Float32>) == kSiluBuffers * sizeof(void*));
static_assert(sizeof(SumBuffers<Float32>) == kSumBuffers * sizeof(void*));

// The arrays from `first_output` on are written.
template <typename Args, size_t kCount>
void launch(
    Backend& backend,
    const char* kernel,
    const MoePlan<Args>& plan,
    const std::array<const mx::array*, kCount>& arrays,
    size_t first_output,
    mx::Stream stream) {
  std::array<Binding, kCount> bindings;
  size_t bytes = 0;
  for (size_t i = 0; i < kCount; ++i) {
    bindings[i] = binding(arrays[i], i >= first_output);
    bytes += arrays[i] ? arrays[i]->nbytes() : 0;
  }
  backend.launch(
      {.family = "moe",
       .kernel = kernel,
       .type = element_type_of(*arrays[0]),
       .constants = constants_of(plan.options),
       .args = bytes_of(plan.args),
       .bindings = bindings,
       .grid = plan.grid,
       .work = {.units = plan.units, .bytes = bytes}},
      stream);
}

// Inputs: gate and up.
class SiluMul : public Differentiable {
 public:
  using Differentiable::Differentiable;

  DEFINE_NAME(SiluMul)

  bool is_equivalent(const mx::Primitive&) const override { return true; }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    constexpr const char* kOp = "silu_mul";
    const mx::array& gate = inputs[kGate];
    check_floating(kOp, "gate", gate);
    check_max_rank(kOp, "gate", gate, kMaxAxes + 1);
    check_size(kOp, "gate", gate.shape(), kLog2MaxElements);
    check_dtype(kOp, "up", inputs[kUp], "gate", gate.dtype());
    check_shape(kOp, "up", inputs[kUp], gate.shape(), "as gate has");
    return {gate.shape()};
  }

  Mapped vmap(const Arrays& inputs, const std::vector<int>& axes) override {
    const int size = batch_size(inputs, axes);
    const auto first = [&](int i) { return batch_first(inputs[i], axes[i], size, stream()); };
    return {{silu_mul(first(kGate), first(kUp), stream())}, {0}};
  }

 private:
  Arrays formula(const Arrays& inputs) override {
    const mx::Stream s = stream();
    const mx::array& gate = inputs[kGate];
    return {mx::multiply(mx::multiply(gate, mx::sigmoid(gate, s), s), inputs[kUp], s)};
  }

  void evaluate(Backend& backend, const Arrays& inputs, Arrays& outputs) override {
    const mx::array& spare = inputs[inputs[kGate].is_donatable() ? kGate : kUp];
    reuse_or_allocate(backend, spare, inputs, outputs[0], outputs);
    if (outputs[0].size() > 0) {
      const SiluArrays arrays = {&inputs[kGate], &inputs[kUp], &outputs[0]};
      launch(backend, "silu_mul", plan_silu_mul(arrays, backend), arrays, kProduct, stream());
    }
  }
};

mx::array rms_norm_formula(const mx::array& x, const mx::array& weight, float eps, mx::Stream s) {
  const mx::array mean = mx::mean(mx::square(x, s), -1, true, s);
  return mx::multiply(
      mx::multiply(x, mx::rsqrt(mx::add(mean, mx::array(eps), s), s), s), weight, s);
}

// Inputs: experts and weights, then the residual if any, then the norm's weight if any.
class WeightedSum : public Differentiable {
 public:
  static Arrays apply(const Arrays& inputs, float eps, mx::Stream stream) {
    const mx::Dtype dtype = inputs[kExperts].dtype();
    return outputs_of(std::make_shared<WeightedSum>(stream, eps), inputs, {dtype, dtype});
  }

  WeightedSum(mx::Stream stream, float eps) : Differentiable(stream), eps_(eps) {}

  DEFINE_NAME(WeightedSum)

  bool is_equivalent(const mx::Primitive& other) const override {
    return eps_ == static_cast<const WeightedSum&>(other).eps_;
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    const bool norm = inputs.size() > kNormWeight;
    const char* op = norm ? "weighted_sum_rms_norm" : "weighted_sum";
    const mx::array& experts = inputs[kExperts];
    check_floating(op, "experts", experts);
    if (experts.ndim() < 2) {
      refuse(op, "experts must have shape [..., experts, width], but got ", experts.shape());
    }
    if (experts.shape(-1) > kMaxWidth) {
      refuse(op, "experts must have a width of at most 2^30, but got shape ", experts.shape());
    }
    check_max_rank(op, "experts", experts, kMaxAxes + 2);
    mx::Shape shape(experts.shape().begin(), experts.shape().end() - 1);
    check_weights_dtype(op, "weights", inputs[kRouting], "experts", experts.dtype());
    check_shape(op, "weights", inputs[kRouting], shape, "one for each expert");
    shape.back() = experts.shape(-1);
    check_size(op, "The result", shape, kLog2MaxElements);
    if (inputs.size() > kResidual) {
      check_dtype(op, "residual", inputs[kResidual], "experts", experts.dtype());
      check_shape(op, "residual", inputs[kResidual], shape, "that of the sum");
    }
    if (norm) {
      check_weights_dtype(op, "norm_weight", inputs[kNormWeight], "experts", experts.dtype());
      check_shape(op, "norm_weight", inputs[kNormWeight], {shape.back()}, "the experts' width");
    }
    return std::vector<mx::Shape>(norm ? 2 : 1, shape);
  }

  Mapped vmap(const Arrays& inputs, const std::vector<int>& axes) override {
    const auto op = [this](const Arrays& arrays) { return apply(arrays, eps_, stream()); };
    if (inputs.size() > kNormWeight && axes[kNormWeight] >= 0) {
      return map_by_loop(op, inputs, axes, stream());
    }
    Arrays batched = inputs;
    for (size_t i = 0; i < std::min<size_t>(inputs.size(), kNormWeight); ++i) {
      batched[i] = batch_first(inputs[i], axes[i], batch_size(inputs, axes), stream());
    }
    const Arrays outputs = op(batched);
    return {outputs, std::vector<int>(outputs.size(), 0)};
  }

 private:
  Arrays formula(const Arrays& inputs) override {
    const mx::Stream s = stream();
    const mx::array weights = mx::expand_dims(inputs[kRouting], -1, s);
    mx::array sum = mx::sum(mx::multiply(inputs[kExperts], weights, s), -2, false, s);
    if (inputs.size() > kResidual) {
      sum = mx::add(sum, inputs[kResidual], s);
    }
    if (inputs.size() <= kNormWeight) {
      return {sum};
    }
    return {sum, rms_norm_formula(sum, inputs[kNormWeight], eps_, s)};
  }

  void evaluate(Backend& backend, const Arrays& inputs, Arrays& outputs) override {
    SumArrays arrays = {};
    for (size_t i = 0; i < inputs.size(); ++i) {
      arrays[i] = &inputs[i];
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (i == 0 && arrays[kResidual]) {
        reuse_or_allocate(backend, inputs[kResidual], inputs, outputs[i], outputs);
      } else {
        backend.allocate(outputs[i], stream());
      }
      arrays[kSum + i] = &outputs[i];
    }
    if (outputs[0].size() > 0) {
      const auto plan = plan_weighted_sum(arrays, eps_, backend);
      launch(backend, "weighted_sum", plan, arrays, kSum, stream());
    }
  }

  float eps_;
};

// Inputs: x, the residual and the norm's weight. To the kernel, x is one expert with no weight.
class AddRmsNorm : public Differentiable {
 public:
  AddRmsNorm(mx::Stream stream, float eps) : Differentiable(stream), eps_(eps) {}

  DEFINE_NAME(AddRmsNorm)

  bool is_equivalent(const mx::Primitive& other) const override {
    return eps_ == static_cast<const AddRmsNorm&>(other).eps_;
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    constexpr const char* kOp = "add_rms_norm";
    const mx::array& x = inputs[0];
    check_floating(kOp, "x", x);
    if (x.ndim() == 0 || x.shape(-1) > kMaxWidth) {
      refuse(kOp, "x must have a last axis of at most 2^30, but got shape ", x.shape());
    }
    check_max_rank(kOp, "x", x, kMaxAxes + 1);
    check_size(kOp, "x", x.shape(), kLog2MaxElements);
    check_dtype(kOp, "residual", inputs[1], "x", x.dtype());
    check_shape(kOp, "residual", inputs[1], x.shape(), "as x has");
    check_weights_dtype(kOp, "weight", inputs[2], "x", x.dtype());
    check_shape(kOp, "weight", inputs[2], {x.shape(-1)}, "the width of x");
    return {x.shape(), x.shape()};
  }

  Mapped vmap(const Arrays& inputs, const std::vector<int>& axes) override {
    const auto op = [this](const Arrays& x) {
      return add_rms_norm(x[0], x[1], x[2], eps_, stream());
    };
    if (axes[2] >= 0) {
      return map_by_loop(op, inputs, axes, stream());
    }
    const int size = batch_size(inputs, axes);
    const auto first = [&](int i) { return batch_first(inputs[i], axes[i], size, stream()); };
    return {op({first(0), first(1), inputs[2]}), {0, 0}};
  }

 private:
  Arrays formula(const Arrays& inputs) override {
    const mx::array sum = mx::add(inputs[0], inputs[1], stream());
    return {sum, rms_norm_formula(sum, inputs[2], eps_, stream())};
  }

  void evaluate(Backend& backend, const Arrays& inputs, Arrays& outputs) override {
    reuse_or_allocate(backend, inputs[1], inputs, outputs[0], outputs);
    backend.allocate(outputs[1], stream());
    if (outputs[0].size() > 0) {
      const SumArrays arrays = {&inputs[0], nullptr,     &inputs[1],
                                &inputs[2], &outputs[0], &outputs[1]};
      launch(
          backend, "weighted_sum", plan_weighted_sum(arrays, eps_, backend), arrays, kSum,
          stream());
    }
  }

  float eps_;
};

}  // namespace

mx::array silu_mul(const mx::array& gate, const mx::array& up, mx::Stream stream) {
  auto primitive = std::make_shared<SiluMul>(stream);
  Arrays inputs = {gate, up};
  mx::Shape shape = std::move(primitive->output_shapes(inputs)[0]);
  return mx::array(std::move(shape), gate.dtype(), std::move(primitive), std::move(inputs));
}

mx::array weighted_sum(
    const mx::array& experts,
    const mx::array& weights,
    const mx::array* residual,
    mx::Stream stream) {
  Arrays inputs = {experts, weights};
  if (residual) {
    inputs.push_back(*residual);
  }
  return WeightedSum::apply(inputs, 0, stream)[0];
}

Arrays weighted_sum_rms_norm(
    const mx::array& experts,
    const mx::array& weights,
    const mx::array& residual,
    const mx::array& norm_weight,
    double eps,
    mx::Stream stream) {
  return WeightedSum::apply(
      {experts, weights, residual, norm_weight}, checked_eps("weighted_sum_rms_norm", "eps", eps),
      stream);
}

Arrays add_rms_norm(
    const mx::array& x,
    const mx::array& residual,
    const mx::array& weight,
    double eps,
    mx::Stream stream) {
  const auto primitive =
      std::make_shared<AddRmsNorm>(stream, checked_eps("add_rms_norm", "eps", eps));
  return outputs_of(primitive, {x, residual, weight}, {x.dtype(), x.dtype()});
}

}  // namespace mlx_fused::moe
