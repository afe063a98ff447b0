#include "csrc/ops/experts/plan.h"

#include "csrc/backend/scratch.h"
#include "csrc/core/planning.h"

namespace mlx_fused::experts {
namespace {

static_assert(sizeof(Buffers<Float32>) == kBuffers * sizeof(void*));

// One launch.
struct Plan {
  // `projections` has one for each of the first roles.
  Plan(
      const Backend& backend,
      const Inputs& inputs,
      const Args& common,
      Input row,
      std::initializer_list<uint32_t> projections)
      : args(common) {
    const Operands<kHidden> operands = {
        inputs[row], inputs[kChosen], inputs[kChosenWeights], inputs[kSharedGateLogit]};
    OperandStrides strides;
    for (size_t i = 0; i < operands.size(); ++i) {
      bindings[i] = binding(operands[i], false);
      strides[i] = strides_of(operands[i]);
    }
    if (!inputs[kChosen]) {
      strides[kLinearResidualOperand] = strides_of(inputs[kResidual]);
    }
    args.tokens = to_axes(merge_axes(inputs[kX]->shape(), inputs[kX]->ndim() - 1, strides));
    args.has_row = inputs[row] != nullptr;
    args.row_stride = float_array(inputs[row]).stride;

    Alignment alignment(backend);
    alignment.add_rows(row == kX ? inputs[kX] : nullptr);
    alignment.add_rows(inputs[kNorm]);
    for (uint32_t role = 0; role < kRoles; ++role) {
      args.matrices[role].format = kAbsent;
      if (role < projections.size() && inputs[place_of(projections.begin()[role])]) {
        add_matrix(inputs, projections.begin()[role], role, alignment);
      }
    }
    options.access = alignment.access() == kWhole ? kWhole : kByElement;
  }

  void add_matrix(const Inputs& inputs, uint32_t projection, uint32_t role, Alignment& alignment) {
    const mx::array* const* parts = &inputs[place_of(projection)];
    const bool is_routed = parts[kWeight]->ndim() == 3;
    const Layout layout = layout_of(inputs, projection);
    Matrix& matrix = args.matrices[role];
    matrix.format = layout.format;
    matrix.group_shift = uint32_t(std::bit_width(layout.group_size / kPiece / 2));
    matrix.has_bias = parts[kBias] != nullptr;
    for (uint32_t part = 0; part < kParts; ++part) {
      if (const mx::array* x = parts[part]) {
        matrix.strides[part] = {
            is_routed ? x->strides(0) : 0, x->strides(is_routed), x->strides(-1)};
        // Like a pool, the experts are mostly left untouched.
        bindings[kMatrices + role * kParts + part] = binding(x, false, is_routed);
      }
    }
    options.formats |= 1u << layout.format;
    const mx::array& weight = *parts[kWeight];
    // A piece of the other widths is read by the word.
    if (layout.format >= kAffine2 && layout.format <= kAffine6 && layout.format != kAffine4) {
      alignment.add_feature_stride(weight.strides(-1));
    } else {
      alignment.add_rows(&weight);
    }
    token_bytes += is_routed ? weight.nbytes() / args.experts * args.top_k : weight.nbytes();
  }

  // A token has `tiles` threadgroups, or units of the CPU's.
  void launch(
      Backend& backend,
      const char* kernel,
      const mx::array& out,
      uint32_t tiles,
      uint32_t threads,
      mx::Stream stream) {
    // Decoding a byte of weights takes the CPU about this many times as long as moving it.
    constexpr size_t kDecodingCost = 4;
    constexpr uint32_t kSharedSums = kRows + 1;  // One is of the squares, for a norm.
    const uint32_t tokens = uint32_t(out.size() / out.shape(-1));
    args.tiles = divisor(tiles);
    args.token_count = divisor(tokens);
    backend.launch(
        {.family = "experts",
         .kernel = kernel,
         .type = element_type_of(out),
         .constants = constants_of(options),
         .args = bytes_of(args),
         .bindings = bindings,
         .grid =
             {.threadgroups = {tokens * tiles},
              .threads = {threads},
              .threadgroup_bytes = threads / kSimdWidth * kSharedSums * uint32_t(sizeof(float))},
         .work = {.units = tokens * tiles, .bytes = tokens * token_bytes * kDecodingCost}},
        stream);
  }

  Args args;
  Options options = {};
  std::array<Binding, kBuffers> bindings = {};
  size_t token_bytes = 0;
};

}  // namespace

void launch_experts(
    Backend& backend,
    const Inputs& inputs,
    const Activation& activation,
    const mx::array& out,
    mx::Stream stream) {
  constexpr uint32_t kOther = kSharedFirst;
  const mx::array *up = inputs[place_of(kUp)], *shared_up = inputs[place_of(kOther + kUp)];
  Args args = {};
  args.experts = up->shape(0);
  args.top_k = inputs[kChosen]->shape(-1);
  args.width = inputs[kX]->shape(-1);
  args.hidden_size[kRouted] = up->shape(1);
  args.hidden_size[kShared] = shared_up ? shared_up->shape(0) : 0;
  args.expert_pieces = divisor(ceil_div(args.hidden_size[kRouted], kPiece));
  args.pieces = args.top_k * args.expert_pieces.value + ceil_div(args.hidden_size[kShared], kPiece);
  args.activation = activation;
  args.indices = index_array(inputs[kChosen]);
  args.weights = float_array(inputs[kChosenWeights]);
  args.shared_logit = float_array(inputs[kSharedGateLogit]);

  const uint32_t tokens = uint32_t(out.size() / args.width);
  const mx::array hidden =
      scratch(backend, {int(tokens), int(args.pieces * kPiece)}, mx::float32, stream);
  const bool is_gpu = backend.max_threadgroup_bytes() > 0;

  Plan first(backend, inputs, args, kX, {kUp, kOther + kUp, kGate, kOther + kGate});
  first.bindings[kHidden] = binding(&hidden, true);
  first.launch(
      backend, "experts_up", out, args.pieces * (is_gpu ? kPiece / kUpRows : 1), kUpThreads,
      stream);

  // The threads depend on the sizes alone, and so does the order of every sum.
  Plan second(backend, inputs, args, kResidual, {kDown, kOther + kDown});
  second.bindings[kHidden] = binding(&hidden, true);
  second.bindings[kOut] = binding(&out, true);
  second.launch(
      backend, "experts_down", out, ceil_div(args.width, is_gpu ? kRows : kPiece),
      threads_for(args.pieces), stream);
}

void launch_linear(
    Backend& backend,
    const Inputs& inputs,
    const NormSettings& norm,
    const Arrays& outputs,
    mx::Stream stream) {
  Args args = {};
  args.width = inputs[kX]->shape(-1);
  args.extras = {
      .norm_stride = float_array(inputs[kNorm]).stride,
      .residual_stride = float_array(inputs[kResidual]).stride,
      .eps = norm.eps,
      .has_norm = inputs[kNorm] != nullptr,
      .keeps_normed = norm.keeps_normed,
      .has_residual = inputs[kResidual] != nullptr};
  const auto [first, second, third, fourth] = kLinearSlots;
  Plan plan(backend, inputs, args, kX, {first, second, third, fourth});
  plan.bindings[kNormWeight] = binding(inputs[kNorm], false);
  plan.bindings[kLinearResidual] = binding(inputs[kResidual], false);
  plan.bindings[kNormed] = binding(norm.keeps_normed ? &outputs.back() : nullptr, true);
  uint32_t stripes = 0;
  for (size_t i = 0; i < outputs.size() - norm.keeps_normed; ++i) {
    const uint32_t rows = plan.args.hidden_size[i] = outputs[i].shape(-1);
    stripes += ceil_div(rows, backend.max_threadgroup_bytes() > 0 ? kRows : kPiece);
    plan.bindings[kOut + i] = binding(&outputs[i], true);
  }
  // A thread takes longer to start and to share its sums than to multiply one piece. So it gets at
  // least two, if the rows are enough to fill a GPU even then.
  constexpr uint32_t kManyStripes = 1024;
  const uint32_t pieces = ceil_div(args.width, kPiece);
  const uint32_t each = stripes >= kManyStripes && pieces <= kMaxThreads ? 2 : 1;
  plan.launch(backend, "linear", outputs[0], stripes, threads_for(ceil_div(pieces, each)), stream);
}

}  // namespace mlx_fused::experts
