#include "csrc/ops/rope/primitive.h"

#include "csrc/core/errors.h"
#include "csrc/core/heads.h"
#include "csrc/core/planning.h"
#include "csrc/mlx_compat/graph.h"
#include "csrc/ops/rope/checks.h"
#include "csrc/ops/rope/plan.h"
#include "csrc/paged/overlap.h"

namespace mlx_fused::rope {
namespace {

static_assert(kRopeBuffers <= kMaxBindings);
static_assert(sizeof(RopeBuffers<Float32>) == kRopeBuffers * sizeof(void*));

constexpr uint32_t bit(uint32_t buffer) { return 1u << buffer; }

// What each dispatch of the split path binds, so that they do not wait for one another.
constexpr uint32_t kCommon = (bit(kAngles + 1) - 1) | bit(kRecentSlots);  // Indices and angles.
constexpr uint32_t kBuffersOfPart[kParts] = {
    kCommon | bit(kQ) | bit(kQNorm) | bit(kQBias) | bit(kQOut),
    kCommon | bit(kK) | bit(kKNorm) | bit(kKBias) | bit(kKOut) | bit(kKPool) | bit(kKScales) |
        bit(kKBiases) | bit(kKRecent),
    kCommon | bit(kV) | bit(kVBias) | bit(kVPool) | bit(kVScales) | bit(kVBiases) | bit(kVRecent)};

constexpr RopeBuffer kInputOfPart[kParts] = {kQ, kK, kV};

bool holds_data(const RopeArrays& arrays) {
  const auto holds = [&](RopeBuffer buffer) {
    return arrays[buffer] && arrays[buffer]->size() > 0;
  };
  return holds(kQ) || holds(kK) || holds(kV);
}

// Dispatches one part, or all of them if `part` is kParts.
void launch(
    Backend& backend,
    const RopePlan& plan,
    uint32_t part,
    const RopeArrays& arrays,
    std::span<const mx::array> after,
    mx::Stream stream) {
  Options options = plan.options;
  options.only_part = part;
  Grid grid = {.threadgroups = {0}, .threads = {plan.threads}};
  uint32_t buffers = 0;
  for (uint32_t which = 0; which < kParts; ++which) {
    if (part == kParts || part == which) {
      grid.threadgroups.x += plan.threadgroups[which];
      grid.threadgroup_bytes = std::max(grid.threadgroup_bytes, plan.threadgroup_bytes[which]);
      buffers |= kBuffersOfPart[which];
    }
  }
  std::array<Binding, kRopeBuffers> bindings;
  for (uint32_t i = 0; i < kRopeBuffers; ++i) {
    const bool written = i >= kKPool;
    bindings[i] = binding(buffers & bit(i) ? arrays[i] : nullptr, written, written && i < kQOut);
  }
  backend.launch(
      {.family = "rope",
       .kernel = "rope",
       .type = element_type_of(*arrays[arrays[kQ] ? kQ : kK]),
       .constants = constants_of(options),
       .args = bytes_of(plan.args),
       .bindings = bindings,
       .after = after,
       .grid = grid,
       .work = {.units = plan.args.locate.tokens, .bytes = plan.bytes}},
      stream);
}

}  // namespace

Arrays RopePrimitive::apply(const RopeCall& call, const RopeArrays& arrays, mx::Stream stream) {
  check_call(call, arrays);
  Arrays inputs;
  inputs.reserve(kQOut);
  uint32_t present = 0;
  RopeArrays taken = arrays;
  std::array<int, kParts> heads = {};
  for (uint32_t part = 0; call.op == RopeOp::rope_cache && part < kParts; ++part) {
    const mx::array*& x = taken[kInputOfPart[part]];
    if (const mx::array* projection = x && x->size() > 0 ? projection_behind(*x) : nullptr) {
      heads[part] = std::exchange(x, projection)->shape(1);
    }
  }
  for (uint32_t i = 0; i < kQOut; ++i) {
    if (arrays[i]) {
      inputs.push_back(*taken[i]);
      present |= bit(i);
    }
  }
  if (arrays[kKPool] && !call.is_pure()) {
    append_dependencies(inputs, std::span(arrays).subspan(kKPool, kQOut - kKPool));
  }
  if (arrays[kKPool] && is_tracing()) {
    for (uint32_t i = kKPool; i < kQOut; ++i) {
      if (arrays[i]) {
        check_traced_pool(call.name(), call.name(RopeBuffer(i)), *arrays[i]);
      }
    }
  }

  auto primitive = std::make_shared<RopePrimitive>(stream, call, present);
  primitive->heads_ = heads;
  Arrays outputs;
  const auto sources = primitive->output_sources();
  outputs.reserve(sources.size());
  for (RopeBuffer source : sources) {
    const mx::array& like = *arrays[source];
    const bool last = outputs.size() + 1 == sources.size();
    outputs.emplace_back(
        like.shape(), like.dtype(), primitive, last ? std::move(inputs) : Arrays(inputs));
  }
  return as_siblings(std::move(outputs));
}

void RopePrimitive::evaluate(Backend& backend, const Arrays& inputs, Arrays& outputs) {
  RopeArrays arrays = by_buffer(inputs);
  if (arrays[kKPool] && !call_.is_pure()) {
    const auto name_of = [this](size_t i) { return call_.name(RopeBuffer(i)); };
    check_disjoint(call_.name(), std::span(arrays).first(kQOut), kKPool, name_of, backend);
  }

  // A pool's output is its input's buffer whoever else holds it, so that no call copies a pool.
  const auto sources = output_sources();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const mx::array& source = *arrays[sources[i]];
    if (!is_pool(i)) {
      reuse_or_allocate(backend, source, inputs, outputs[i], outputs);
    } else if (
        !call_.is_pure() || source.size() == 0 ||
        (source.flags().row_contiguous && is_last_use(source, inputs, outputs))) {
      outputs[i].copy_shared_buffer(source);
    } else {
      copy_to_new_buffer(source, outputs[i]);
    }
    arrays[is_pool(i) ? size_t(sources[i]) : kQOut + i] = &outputs[i];
  }
  if (!holds_data(arrays)) {
    return;
  }
  // Only now, since a view would have kept its input's buffer from being reused.
  std::array<std::optional<mx::array>, kParts> views;
  for (uint32_t part = 0; part < kParts; ++part) {
    if (const mx::array*& x = arrays[kInputOfPart[part]]; heads_[part] > 0) {
      x = &views[part].emplace(split_heads(*x, heads_[part]));
    }
  }

  const RopePlan plan = plan_rope(call_, arrays, backend);
  const auto after = std::span(inputs).subspan(std::popcount(present_));
  if (!plan.split) {
    return launch(backend, plan, kParts, arrays, after, stream());
  }
  for (uint32_t part = 0; part < kParts; ++part) {
    if (plan.threadgroups[part] > 0) {
      launch(backend, plan, part, arrays, after, stream());
    }
  }
}

const mx::array* RopePrimitive::pool_of(size_t output, const Arrays& inputs) const {
  return is_pool(output) && !call_.is_pure() ? by_buffer(inputs)[output_sources()[output]]
                                             : nullptr;
}

bool RopePrimitive::is_idle(const Arrays& inputs) const { return !holds_data(by_buffer(inputs)); }

RopeArrays RopePrimitive::by_buffer(const Arrays& inputs) const {
  RopeArrays arrays = {};
  const mx::array* next = inputs.data();
  for (uint32_t i = 0; i < kQOut; ++i) {
    arrays[i] = present_ & bit(i) ? next++ : nullptr;
  }
  return arrays;
}

mx::SmallVector<RopeBuffer> RopePrimitive::output_sources() const {
  mx::SmallVector<RopeBuffer> sources;
  for (size_t i = 0; i < rotated_outputs(); ++i) {
    sources.push_back(i == 0 ? kQ : kK);
  }
  for (uint32_t i = kKPool; i < kQOut; ++i) {
    if (present_ & bit(i)) {
      sources.push_back(RopeBuffer(i));
    }
  }
  return sources;
}

const char* RopePrimitive::name() const {
  constexpr const char* kNames[] = {
      "RopePoolFused", "Rotary", "FusedRope", "AppendKV", "RopeCache"};
  const bool only_writes = call_.op == RopeOp::rope_cache && rotated_outputs() == 0;
  return only_writes ? "WriteSlots" : kNames[size_t(call_.op)];
}

bool RopePrimitive::is_equivalent(const mx::Primitive& other) const {
  const auto& rope = static_cast<const RopePrimitive&>(other);
  return call_ == rope.call_ && present_ == rope.present_ && heads_ == rope.heads_;
}

std::vector<mx::Shape> RopePrimitive::output_shapes(const Arrays& inputs) {
  const RopeArrays arrays = by_buffer(inputs);
  check_call(call_, arrays);
  std::vector<mx::Shape> shapes;
  for (RopeBuffer source : output_sources()) {
    shapes.push_back(arrays[source]->shape());
  }
  return shapes;
}

}  // namespace mlx_fused::rope
