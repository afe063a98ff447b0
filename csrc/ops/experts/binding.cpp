// The Python binding of the experts.
#include "csrc/core/binding.h"

#include <nanobind/stl/vector.h>

#include "csrc/core/arguments.h"
#include "csrc/core/checks.h"
#include "csrc/ops/experts/op.h"

namespace mlx_fused::experts {
namespace {

constexpr const char* kOp = "experts";

bool is_sequence(Any value) { return PyTuple_Check(value.ptr()) || PyList_Check(value.ptr()); }

class ExpertArguments : public Arguments {
 public:
  using Arguments::Arguments;

  void projection(Inputs& inputs, uint32_t number, Any value) const {
    const char* name = kProjectionNames[number];
    const mx::array** parts = &inputs[place_of(number)];
    if (PyDict_Check(value.ptr())) {
      for (const auto& [key, part] : nb::borrow<nb::dict>(value)) {
        if (!part.is_none()) {
          const std::string keys = std::string("A key of ") + name;
          parts[choice(keys.c_str(), key, {"weight", "scales", "biases", "bias"})] =
              &array(name, part);
        }
      }
    } else if (is_sequence(value) && (nb::len(value) == 2 || nb::len(value) == 3)) {
      for (size_t i = 0; i < nb::len(value); ++i) {
        parts[i] = optional_array(name, PySequence_Fast_GET_ITEM(value.ptr(), i));
      }
    } else if (!(parts[kWeight] = as_array(value))) {
      wrong_type(name, "an mx.array, the result of mx.quantize, or a linear layer", value);
    }
    if (!parts[kWeight] || (parts[kBiases] && !parts[kScales])) {
      refuse(kOp, name, " must have ", parts[kWeight] ? "scales" : "a weight", ", but got none");
    }
  }

  void expert(Inputs& inputs, uint32_t first, Any gate, Any up, Any down) const {
    if (!gate.is_none()) {
      projection(inputs, first + kGate, gate);
    }
    projection(inputs, first + kUp, up);
    projection(inputs, first + kDown, down);
  }

  void shared(Inputs& inputs, Any value) const {
    if (!is_sequence(value) || nb::len(value) != 3) {
      wrong_type("shared", "a tuple of gate, up and down", value);
    }
    PyObject** items = PySequence_Fast_ITEMS(value.ptr());
    expert(inputs, kSharedFirst, items[0], items[1], items[2]);
  }

  Activation activation(Any name, Any limit) const {
    constexpr float kGeluSlope = 1.59576912f;  // 2 sqrt(2 / pi), as tanh(x) = 2 sigmoid(2x) - 1.
    constexpr Activation kKnown[] = {
        kSilu,
        {false, kGeluSlope, kGeluSlope * 0.044715f, INFINITY, INFINITY, 0.0f},
        {true, 0.0f, 0.0f, INFINITY, INFINITY, 0.0f},
        {false, 1.702f, 0.0f, 7.0f, 7.0f, 1.0f}};
    Activation f =
        kKnown[choice("activation", name, {"silu", "gelu_approx", "relu2", "swiglu_oai"})];
    if (const std::optional<double> bound = optional_real("limit", limit)) {
      if (!(*bound > 0)) {
        refuse(kOp, "limit must be positive, but got ", *bound);
      }
      f.gate_limit = f.up_limit = float(*bound);
    }
    return f;
  }
};

mx::array bind_experts(
    Any x,
    Any indices,
    Any weights,
    Any gate,
    Any up,
    Any down,
    Any activation,
    Any limit,
    Any shared,
    Any shared_logit,
    Any residual,
    Any stream) {
  const ExpertArguments read(kOp);
  Inputs inputs = {
      &read.array("x", x), &read.array("indices", indices), read.optional_array("weights", weights),
      read.optional_array("shared_logit", shared_logit), read.optional_array("residual", residual)};
  read.expert(inputs, 0, gate, up, down);
  if (!shared.is_none()) {
    read.shared(inputs, shared);
  }
  return experts(inputs, read.activation(activation, limit), read.stream(stream));
}

Arrays bind_linear(
    Any x,
    nb::typed<nb::list, nb::any> projections,
    Any residual,
    Any norm_weight,
    float eps,
    bool keeps_normed) {
  const ExpertArguments read(kOp);
  Inputs inputs = {&read.array("x", x)};
  inputs[kResidual] = read.optional_array("residual", residual);
  inputs[kNorm] = read.optional_array("norm_weight", norm_weight);
  const uint32_t count = checked_count(kOp, "len(projections)", nb::len(projections), 1, kRoles);
  for (uint32_t i = 0; i < count; ++i) {
    read.projection(inputs, kLinearSlots[i], nb::handle(projections[i]));
  }
  return linear(inputs, {eps, keeps_normed}, read.stream(nb::none()));
}

}  // namespace

void define_family(nb::module_& module) {
  define_op(module, "experts", bind_experts);
  define_op(module, "linear", bind_linear);
}

}  // namespace mlx_fused::experts
