// The Python binding of the gated delta step.
#include "csrc/core/binding.h"

#include "csrc/core/arguments.h"
#include "csrc/core/checks.h"
#include "csrc/ops/delta/op.h"

namespace mlx_fused::delta {
namespace {

constexpr const char* kOp = "gated_delta_step";

class StepArguments : public Arguments {
 public:
  using Arguments::Arguments;

  // One array, or one each for the queries, the keys and the values.
  void parts(const mx::array** to, const char* name, Any value, bool are_three) const {
    if (!are_three) {
      *to = &array(name, value);
      return;
    }
    if (!(PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) || nb::len(value) != kParts) {
      wrong_type(name, "a tuple of three arrays, unless qkv is one mx.array", value);
    }
    for (uint32_t i = 0; i < kParts; ++i) {
      to[i] = &array(name, PySequence_Fast_GET_ITEM(value.ptr(), i));
    }
  }
};

Tuple<mx::array, nb::any, mx::array> bind_step(
    Any qkv,
    Any a,
    Any b,
    Any z,
    Any conv_state,
    Any state,
    Any conv_weight,
    Any a_log,
    Any dt_bias,
    Any norm_weight,
    Any key_heads,
    Any norm_eps,
    Any qk_eps,
    Any gate,
    Any beta_scale,
    Any lower_bound,
    Any mask,
    Any stream) {
  const StepArguments read(kOp);
  const bool are_three = !as_array(qkv);
  Inputs inputs = {};
  read.parts(&inputs[kInputs], "qkv", qkv, are_three);
  read.parts(&inputs[kTaps], "conv_weight", conv_weight, are_three);
  if (!conv_state.is_none()) {
    read.parts(&inputs[kWindows], "conv_state", conv_state, are_three);
  }
  inputs[kA] = &read.array("a", a);
  inputs[kB] = &read.array("b", b);
  inputs[kZ] = &read.array("z", z);
  inputs[kALog] = &read.array("A_log", a_log);
  inputs[kDtBias] = &read.array("dt_bias", dt_bias);
  inputs[kNormWeight] = &read.array("norm_weight", norm_weight);
  inputs[kMask] = read.optional_array("mask", mask);
  inputs[kState] = read.optional_array("state", state);

  const uint32_t heads =
      checked_count(kOp, "key_heads", read.integer("key_heads", key_heads), 1, INT32_MAX);
  const float size = float(sizes_of(inputs, heads).key_size);
  const std::optional<double> bound = read.optional_real("lower_bound", lower_bound);
  // An L2 norm is an RMSNorm over the root of the size, which divides the queries once more.
  const Settings settings = {
      .key_heads = heads,
      .is_sigmoid_gate = read.choice("gate", gate, {"silu", "sigmoid"}),
      .has_lower_bound = bound.has_value(),
      .lower_bound = checked_finite(kOp, "lower_bound", bound.value_or(0)),
      .beta_scale = checked_finite(kOp, "beta_scale", read.real("beta_scale", beta_scale)),
      .gains = {1 / size, 1 / std::sqrt(size)},
      .qk_eps = checked_eps(kOp, "qk_eps", read.real("qk_eps", qk_eps)) / size,
      .norm_eps = checked_eps(kOp, "norm_eps", read.real("norm_eps", norm_eps)),
      .unused = 0};
  Results out(gated_delta_step(inputs, settings, read.stream(stream)));
  const nb::object result = out.array(), next_state = out.array();
  const nb::object windows =
      are_three ? out.tuple({out.array(), out.array(), out.array()}) : out.array();
  return out.tuple({result, windows, next_state});
}

}  // namespace

void define_family(nb::module_& module) { define_op(module, "gated_delta_step", bind_step); }

}  // namespace mlx_fused::delta
