#include "csrc/ops/delta/plan.h"

#include "csrc/core/planning.h"

namespace mlx_fused::delta {
namespace {

static_assert(sizeof(Buffers<Float32>) == kBuffers * sizeof(void*));

constexpr int kNone = -1;

// The axes of `x` that stand for each of an Operand's. One that `x` lacks is ignored.
Operand operand_of(const mx::array* x, int sequence, int token, int head, int feature) {
  if (!x || x->size() == 0) {
    return {};
  }
  const auto stride = [&](int axis) {
    return axis != kNone && axis < int(x->ndim()) ? x->strides(axis) : 0;
  };
  return {stride(sequence), stride(token), stride(head), stride(feature), float_array(x).type, 0};
}

Args args_of(const Inputs& inputs, const Settings& settings, const Sizes& n) {
  Args args = {};
  args.settings = settings;
  args.tokens = n.tokens;
  args.value_heads = n.value_heads;
  args.key_size = n.key_size;
  args.value_size = n.value_size;
  args.arrays = n.arrays;
  for (uint32_t i = 0; i < kParts; ++i) {
    args.first_channel[i] = n.arrays == 1 ? i * settings.key_heads * n.key_size : 0;
    args.channels[i] = inputs[kInputs + i] ? inputs[kInputs + i]->shape(2) : 0;
    args.inputs[i] = operand_of(inputs[kInputs + i], 0, 1, kNone, 2);
    args.windows[i] = operand_of(inputs[kWindows + i], 0, 1, kNone, 2);
    args.taps[i] = operand_of(inputs[kTaps + i], kNone, 1, kNone, 0);
  }
  args.a = operand_of(inputs[kA], 0, 1, 2, 3);
  args.b = operand_of(inputs[kB], 0, 1, 2, kNone);
  args.z = operand_of(inputs[kZ], 0, 1, 2, int(inputs[kZ]->ndim()) - 1);
  args.z.head *= inputs[kZ]->ndim() == 3 ? n.value_size : 1;
  args.a_log = operand_of(inputs[kALog], kNone, kNone, 0, kNone);
  args.dt_bias = operand_of(inputs[kDtBias], kNone, kNone, 0, 1);
  args.norm_weight = operand_of(inputs[kNormWeight], kNone, kNone, kNone, 0);
  args.mask = operand_of(inputs[kMask], 0, 1, kNone, kNone);
  args.state = operand_of(inputs[kState], 0, 2, 1, 3);
  return args;
}

}  // namespace

void launch_step(
    Backend& backend,
    const Inputs& inputs,
    const Settings& settings,
    const Arrays& outputs,
    mx::Stream stream) {
  const Sizes n = sizes_of(inputs, settings.key_heads);
  const mx::array& next_state = outputs[kNextState - kOut];
  Alignment alignment(backend);
  alignment.add_rows(inputs[kState]);
  alignment.add_rows(&next_state);
  const Options options = {
      .access = alignment.access() == kWhole ? kWhole : kByElement,
      .turns = ceil_div(n.key_size, kTurn),
      .taps = uint32_t(n.taps),
      .has_feature_gates = inputs[kA]->ndim() == 4};

  Args args = args_of(inputs, settings, n);
  args.is_in_place =
      inputs[kState] && backend.address(*inputs[kState]) == backend.address(next_state);
  const uint32_t token_bytes = layout_of(options.turns, n.value_size).size * sizeof(float);
  args.pass_tokens = std::min(args.tokens, backend.max_threadgroup_bytes() / token_bytes);

  std::array<Binding, kBuffers> bindings = {};
  for (size_t i = 0; i < kOut + outputs.size(); ++i) {
    bindings[i] = binding(i < kOut ? inputs[i] : &outputs[i - kOut], i >= kOut);
  }
  const uint32_t heads = uint32_t(n.sequences * n.value_heads);
  backend.launch(
      {.family = "delta",
       .kernel = "gated_delta",
       .type = element_type_of(*inputs[kInputs]),
       .constants = constants_of(options),
       .args = bytes_of(args),
       .bindings = bindings,
       .grid =
           {.threadgroups = {heads},
            .threads = {kMaxThreads},
            .threadgroup_bytes = args.pass_tokens * token_bytes},
       .work = {.units = heads, .bytes = next_state.nbytes() * (1 + n.tokens)}},
      stream);
}

}  // namespace mlx_fused::delta
