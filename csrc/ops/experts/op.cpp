#include "csrc/ops/experts/op.h"

#include "csrc/core/checks.h"
#include "csrc/ops/experts/plan.h"

namespace mlx_fused::experts {
namespace {

constexpr const char* kOp = "experts";

// These keep a launch below 2^32 threads.
constexpr int kLog2MaxElements = 26, kLog2MaxHidden = 27;

// The weights that one projection reads for all tokens. macOS ends a dispatch that runs for
// seconds.
constexpr int kLog2MaxProducts = 36;

// What a projection multiplies: x, or the features of the same expert's up projection.
int input_size(const Inputs& inputs, uint32_t projection) {
  return projection % kSharedFirst == kDown ? inputs[place_of(projection - 1)]->shape(-2)
                                            : inputs[kX]->shape(-1);
}

// `rows` is its shape without the last axis.
void check_projection(const Inputs& inputs, uint32_t projection, const mx::Shape& rows) {
  const mx::array* const* parts = &inputs[place_of(projection)];
  const char* name = kProjectionNames[projection];
  for (const Part part : {kWeight, kScales, kBiases, kBias}) {
    constexpr const char* kParts[] = {"weight", "scales", "biases", "bias"};
    const mx::array* x = parts[part];
    if (x &&
        (x->ndim() != rows.size() + (part != kBias) ||
         !std::equal(rows.begin(), rows.end(), x->shape().begin()))) {
      refuse(
          kOp, name, " must have its ", kParts[part], part == kBias ? " in shape " : " in rows of ",
          rows, ", but got shape ", x->shape());
    }
    const mx::Dtype dtype = part == kWeight && parts[kScales] ? mx::uint32
        : part == kScales && !parts[kBiases]                  ? mx::uint8
                                                              : inputs[kX]->dtype();
    if (x && x->dtype() != dtype) {
      refuse(kOp, name, " must have its ", kParts[part], " in ", dtype, ", but got ", x->dtype());
    }
  }
  layout_of(inputs, projection);
}

// The routed experts, or the shared one. Returns its hidden size.
int check_expert(const Inputs& inputs, uint32_t first) {
  const mx::array& up = *inputs[place_of(first + kUp)];
  const char* name = kProjectionNames[first + kUp];
  check_rank(kOp, name, up, first ? 2 : 3, first ? "[hidden, width]" : "[experts, hidden, width]");
  if (up.size() == 0) {
    refuse(kOp, name, " must not be empty, but got shape ", up.shape());
  }
  mx::Shape rows(up.shape().begin(), up.shape().end() - 1);
  check_projection(inputs, first + kUp, rows);
  if (inputs[place_of(first + kGate)]) {
    check_projection(inputs, first + kGate, rows);
  }
  rows.back() = inputs[kX]->shape(-1);
  check_projection(inputs, first + kDown, rows);
  return up.shape(-2);
}

class Experts : public WithOperands<kInputs, Activation> {
 public:
  using WithOperands::WithOperands;

  DEFINE_NAME(Experts)

  std::vector<mx::Shape> output_shapes(const Arrays& arrays) override {
    const Inputs inputs = operands_of(arrays);
    const mx::array &x = *inputs[kX], &indices = *inputs[kChosen];
    check_floating(kOp, "x", x);
    if (x.ndim() == 0 || x.shape(-1) == 0) {
      refuse(kOp, "x must have shape [..., width], with some width, but got ", x.shape());
    }
    check_max_rank(kOp, "x", x, kMaxAxes + 1);
    check_size(kOp, "x", x.shape(), kLog2MaxElements);
    check_index_dtype(kOp, "indices", indices);
    mx::Shape shape = x.shape();
    shape.back() = indices.ndim() ? std::max(indices.shape(-1), 1) : 1;
    check_shape(kOp, "indices", indices, shape, "some experts for each token of x");
    if (const mx::array* weights = inputs[kChosenWeights]) {
      check_floating(kOp, "weights", *weights);
      check_shape(kOp, "weights", *weights, shape, "as indices has");
    }
    if (const mx::array* residual = inputs[kResidual]) {
      check_dtype(kOp, "residual", *residual, "x", x.dtype());
      check_shape(kOp, "residual", *residual, x.shape(), "as x has");
    }
    const auto padded = [](int size) { return std::ceil(size / double(kPiece)) * double(kPiece); };
    double hidden = shape.back() * padded(check_expert(inputs, 0));
    const bool has_shared = inputs[place_of(uint32_t(kSharedFirst) + kUp)];
    hidden += has_shared ? padded(check_expert(inputs, kSharedFirst)) : 0;
    if (hidden * double(x.size() / x.shape(-1)) > 1 << kLog2MaxHidden) {
      refuse(
          kOp, "x must have tokens whose experts have at most 2^", kLog2MaxHidden,
          " hidden features in all, but got shape ", x.shape(), " with ", int64_t(hidden), " each");
    }
    if (hidden * double(x.size()) > std::ldexp(1, kLog2MaxProducts)) {
      refuse(
          kOp, "x must have tokens that need at most 2^", kLog2MaxProducts,
          " products in a projection, but got shape ", x.shape(), " with ", int64_t(hidden),
          " hidden features each. For so many, mx.gather_qmm is faster");
    }
    if (const mx::array* logit = inputs[kSharedGateLogit]) {
      if (!has_shared) {
        refuse(kOp, "shared_logit needs a shared expert, but got shared=None");
      }
      shape.back() = 1;
      check_floating(kOp, "shared_logit", *logit);
      check_shape(kOp, "shared_logit", *logit, shape, "one for each token");
    }
    return {x.shape()};
  }

 private:
  void evaluate(Backend& backend, const Arrays& arrays, Arrays& outputs) override {
    backend.allocate(outputs[0], stream());
    if (outputs[0].size() > 0) {
      launch_experts(backend, operands_of(arrays), settings_, outputs[0], stream());
    }
  }
};

class Linear : public WithOperands<kInputs, NormSettings> {
 public:
  using WithOperands::WithOperands;

  DEFINE_NAME(Linear)

  std::vector<mx::Shape> output_shapes(const Arrays& arrays) override {
    const Inputs inputs = operands_of(arrays);
    const mx::array& x = *inputs[kX];
    check_floating(kOp, "x", x);
    check_max_rank(kOp, "x", x, kMaxAxes + 1);
    std::vector<mx::Shape> shapes;
    mx::Shape all = x.shape();
    int64_t rows = 0;
    for (const uint32_t slot : kLinearSlots) {
      if (const mx::array* weight = inputs[place_of(slot)]) {
        check_rank(kOp, "A weight", *weight, 2, "[outputs, width]");
        if (x.ndim() == 0 || x.size() == 0 || weight->size() == 0) {
          refuse(kOp, "No array may be empty, but got ", x.shape(), " and ", weight->shape());
        }
        check_projection(inputs, slot, {weight->shape(0)});
        shapes.push_back(x.shape());
        rows += shapes.back().back() = weight->shape(0);
        all.back() = int(std::min<int64_t>(rows, INT32_MAX));
        check_size(
            kOp, "The results", all, stream().device == mx::Device::cpu ? 31 : kLog2MaxElements);
      }
    }
    if (const mx::array* residual = inputs[kResidual]) {
      check_dtype(kOp, "residual", *residual, "x", x.dtype());
      check_shape(kOp, "residual", *residual, shapes.at(0), "as the first result has");
    }
    if (const mx::array* weight = inputs[kNorm]) {
      check_dtype(kOp, "norm_weight", *weight, "x", x.dtype());
      check_shape(kOp, "norm_weight", *weight, {x.shape(-1)}, "one for each feature of x");
      if (settings_.keeps_normed) {
        shapes.push_back(x.shape());
      }
    } else if (settings_.keeps_normed) {
      refuse(kOp, "keeps_normed needs norm_weight, but got None");
    }
    return shapes;
  }

 private:
  void evaluate(Backend& backend, const Arrays& arrays, Arrays& outputs) override {
    for (mx::array& out : outputs) {
      backend.allocate(out, stream());
    }
    launch_linear(backend, operands_of(arrays), settings_, outputs, stream());
  }
};

}  // namespace

Arrays linear(const Inputs& inputs, const NormSettings& norm, mx::Stream stream) {
  const auto primitive = std::make_shared<Linear>(stream, kOp, inputs, norm);
  const mx::Dtype dtype = inputs[kX]->dtype();
  return outputs_of(primitive, Linear::inputs_of(inputs), {dtype, dtype, dtype, dtype, dtype});
}

Layout layout_of(const Inputs& inputs, uint32_t projection) {
  const mx::array* const* parts = &inputs[place_of(projection)];
  const char* name = kProjectionNames[projection];
  const int64_t size = input_size(inputs, projection), columns = parts[kWeight]->shape(-1);
  if (!parts[kScales]) {
    if (columns != size) {
      refuse(kOp, name, " must take ", size, " features, but got shape ", parts[kWeight]->shape());
    }
    return {kPlain, 0};
  }
  const int64_t groups = parts[kScales]->shape(-1);
  const int64_t bits = 32 * columns % size ? 0 : 32 * columns / size;
  const uint32_t group = groups == 0 || size % groups ? 0 : uint32_t(size / groups);
  if (!parts[kBiases]) {
    if ((bits == 4 && (group == 16 || group == 32)) || (bits == 8 && group == 32)) {
      return {bits == 8 ? kMxfp8 : group == 16 ? kNvfp4 : kMxfp4, group};
    }
  } else if (
      bits >= 2 && bits <= 8 && bits != 7 && (group == 32 || group == 64 || group == 128) &&
      parts[kBiases]->shape(-1) == groups) {
    return {Format(bits), group};
  }
  refuse(
      kOp, name, " must be what mx.quantize makes of rows of ", size, " features, but got ",
      columns, " words, ", groups, " scales and ", parts[kBiases] ? parts[kBiases]->shape(-1) : 0,
      " biases a row");
}

mx::array experts(const Inputs& inputs, const Activation& activation, mx::Stream stream) {
  const auto primitive = std::make_shared<Experts>(stream, kOp, inputs, activation);
  return outputs_of(primitive, Experts::inputs_of(inputs), {inputs[kX]->dtype()})[0];
}

}  // namespace mlx_fused::experts
