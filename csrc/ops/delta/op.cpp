#include "csrc/ops/delta/op.h"

#include "csrc/core/checks.h"
#include "csrc/ops/delta/plan.h"

namespace mlx_fused::delta {
namespace {

constexpr const char* kOp = "gated_delta_step";

// A threadgroup takes its tokens one after another, and macOS ends a dispatch that runs for
// seconds.
constexpr int kMaxTokens = 4096;
constexpr int kMaxHeads = 1 << 23;  // Of all sequences.

// `x` has the first shape, or the second.
void check_either(const char* name, const mx::array& x, const mx::Shape& a, const mx::Shape& b) {
  check_floating(kOp, name, x);
  if (x.shape() != a && x.shape() != b) {
    refuse(kOp, name, " must have shape ", a, " or ", b, ", but got ", x.shape());
  }
}

// Returns the channels of all inputs.
int64_t check_convolution(const Inputs& inputs, Sizes& n) {
  const mx::array& first = *inputs[kInputs];
  int64_t total = 0;
  for (int i = 0; i < n.arrays; ++i) {
    const mx::array &x = *inputs[kInputs + i], &taps = *inputs[kTaps + i];
    check_floating(kOp, "qkv", x);
    check_dtype(kOp, "qkv", x, "its first array", first.dtype());
    check_rank(kOp, "qkv", x, 3, "[sequences, tokens, channels]");
    const int channels = x.shape(2);
    check_shape(
        kOp, "qkv", x, {first.shape(0), first.shape(1), channels}, "as its first array has");
    check_dtype(kOp, "conv_weight", taps, "qkv", x.dtype());
    n.taps = i ? n.taps : taps.ndim() < 2 ? 1 : taps.shape(1);
    check_either("conv_weight", taps, {channels, n.taps, 1}, {channels, n.taps});
    checked_count(kOp, "conv_weight's taps", n.taps, 1, kMaxTaps);
    if (const mx::array* window = inputs[kWindows + i]) {
      check_dtype(kOp, "conv_state", *window, "qkv", x.dtype());
      check_shape(
          kOp, "conv_state", *window, {x.shape(0), n.taps - 1, channels},
          "a row less than the taps");
    }
    total += channels;
  }
  n.sequences = first.shape(0);
  n.tokens = int(checked_count(kOp, "qkv's tokens", first.shape(1), 1, kMaxTokens));
  return total;
}

class GatedDelta : public WithOperands<kOut, Settings> {
 public:
  using WithOperands::WithOperands;

  DEFINE_NAME(GatedDelta)

  std::vector<mx::Shape> output_shapes(const Arrays& arrays) override {
    const Inputs inputs = operands_of(arrays);
    const Sizes n = sizes_of(inputs, settings_.key_heads);
    std::vector<mx::Shape> shapes = {
        inputs[kZ]->shape(), {n.sequences, n.value_heads, n.value_size, n.key_size}};
    for (int i = 0; i < n.arrays; ++i) {
      shapes.push_back({n.sequences, n.taps - 1, inputs[kInputs + i]->shape(2)});
    }
    return shapes;
  }

 private:
  void evaluate(Backend& backend, const Arrays& arrays, Arrays& outputs) override {
    const Inputs inputs = operands_of(arrays);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (i == kNextState - kOut && inputs[kState]) {
        reuse_or_allocate(backend, *inputs[kState], arrays, outputs[i], outputs);
      } else {
        backend.allocate(outputs[i], stream());
      }
    }
    if (outputs[0].size() > 0) {
      launch_step(backend, inputs, settings_, outputs, stream());
    }
  }
};

}  // namespace

Sizes sizes_of(const Inputs& inputs, uint32_t key_heads) {
  Sizes n = {};
  n.arrays = inputs[kInputs + 1] ? int(kParts) : 1;
  const int64_t channels = check_convolution(inputs, n);
  const mx::array &b = *inputs[kB], &norm_weight = *inputs[kNormWeight];
  check_floating(kOp, "b", b);
  check_rank(kOp, "b", b, 3, "[sequences, tokens, value heads]");
  const int heads = n.value_heads = std::max(b.shape(2), 1);
  check_shape(kOp, "b", b, {n.sequences, n.tokens, heads}, "for the tokens of qkv");
  checked_count(kOp, "b's sequences times heads", int64_t(n.sequences) * heads, 0, kMaxHeads);
  if (key_heads == 0 || heads % key_heads) {
    refuse(kOp, "key_heads must divide the ", heads, " value heads of b, but got ", key_heads);
  }
  check_floating(kOp, "norm_weight", norm_weight);
  check_rank(kOp, "norm_weight", norm_weight, 1, "[value size]");
  n.value_size =
      int(checked_count(kOp, "norm_weight's size", norm_weight.size(), 1, kMaxValueSize));

  const int64_t values = int64_t(heads) * n.value_size, keys = (channels - values) / 2;
  const bool parts_fit = n.arrays == 1 ||
      (inputs[kInputs + 0]->shape(2) == keys && inputs[kInputs + 1]->shape(2) == keys);
  if (keys <= 0 || 2 * keys + values != channels || keys % key_heads || !parts_fit) {
    refuse(
        kOp, "qkv must have queries and keys for ", key_heads, " heads, and then ", values,
        " values, but got ", channels, " channels");
  }
  n.key_size = int(checked_count(kOp, "qkv's key size", keys / key_heads, 1, kMaxKeySize));

  const int sequences = n.sequences, tokens = n.tokens;
  check_either("a", *inputs[kA], b.shape(), {sequences, tokens, heads, n.key_size});
  check_either("A_log", *inputs[kALog], {heads}, {heads, 1});
  check_floating(kOp, "dt_bias", *inputs[kDtBias]);
  check_shape(
      kOp, "dt_bias", *inputs[kDtBias],
      {inputs[kA]->shape().begin() + 2, inputs[kA]->shape().end()}, "that of a token of a");
  check_either(
      "z", *inputs[kZ], {sequences, tokens, int(values)}, {sequences, tokens, heads, n.value_size});
  if (const mx::array* state = inputs[kState]) {
    if (state->dtype() != mx::float32) {
      refuse(kOp, "state must be float32, but got ", state->dtype());
    }
    check_shape(
        kOp, "state", *state, {sequences, heads, n.value_size, n.key_size},
        "[sequences, value heads, value size, key size]");
  }
  if (const mx::array* mask = inputs[kMask]) {
    if (mask->dtype() != mx::bool_) {
      refuse(kOp, "mask must be bool, but got ", mask->dtype());
    }
    check_shape(kOp, "mask", *mask, {sequences, tokens}, "one for each token");
  }
  return n;
}

Arrays gated_delta_step(const Inputs& inputs, const Settings& settings, mx::Stream stream) {
  const auto primitive = std::make_shared<GatedDelta>(stream, kOp, inputs, settings);
  const mx::Dtype dtype = inputs[kInputs]->dtype();
  return outputs_of(
      primitive, GatedDelta::inputs_of(inputs), {dtype, mx::float32, dtype, dtype, dtype});
}

}  // namespace mlx_fused::delta
