#include "csrc/rope/primitive.h"

#include "csrc/errors.h"
#include "csrc/planning.h"
#include "csrc/rope/checks.h"
#include "csrc/rope/lineage.h"
#include "csrc/rope/overlap.h"
#include "csrc/rope/plan.h"

namespace mlx_fused {
namespace {

static_assert(kRopeBuffers <= kMaxBindings);
static_assert(sizeof(RopeBuffers<Float32>) == kRopeBuffers * sizeof(void*));

constexpr uint32_t bit(uint32_t buffer) { return 1u << buffer; }

// What each dispatch of the split path binds, so that they do not wait for one another.
constexpr uint32_t kCommon = bit(kPositions) | bit(kSlots) | bit(kBlockTable) | bit(kAngles);
constexpr uint32_t kBuffersOfPart[kParts] = {
    kCommon | bit(kQ) | bit(kQNorm) | bit(kQOut),
    kCommon | bit(kK) | bit(kKNorm) | bit(kKOut) | bit(kKPool) | bit(kKScales) | bit(kKBiases),
    kCommon | bit(kV) | bit(kVPool) | bit(kVScales) | bit(kVBiases)};

void check_traced_pool(const RopeCall& call, RopeBuffer buffer, const mx::array& pool) {
  if (!comes_from_arguments(pool)) {
    refuse(
        call.name(),
        "This op writes its pools in place, so it supports neither grad nor vmap, and under "
        "mx.compile, which merges equal arrays, a pool must come from the function's arguments or "
        "inputs=, but ",
        call.name(buffer), " was captured or made inside the function");
  }
}

void check_disjoint(const RopeCall& call, const RopeArrays& arrays, const Backend& backend) {
  std::array<Extent, kQOut> extents;
  for (uint32_t i = 0; i < kQOut; ++i) {
    if (!arrays[i] || arrays[i]->size() == 0) {
      continue;
    }
    extents[i] = Extent(*arrays[i], backend);
    if (i < kKPool) {
      continue;
    }
    const char* name = call.name(RopeBuffer(i));
    if (overlaps_itself(*arrays[i])) {
      refuse(
          call.name(), name,
          " is written in place, so its elements must not overlap as those of "
          "a broadcast do, but got shape ",
          arrays[i]->shape(), " with strides ", arrays[i]->strides());
    }
    for (uint32_t other = 0; other < i; ++other) {
      if (extents[other].array && overlap(extents[i], extents[other])) {
        refuse(
            call.name(), name,
            " is written in place, so it must not share memory with another "
            "argument, but it overlaps ",
            call.name(RopeBuffer(other)));
      }
    }
  }
}

}  // namespace

Arrays RopePrimitive::apply(const RopeCall& call, const RopeArrays& arrays, mx::Stream stream) {
  check_call(call, arrays);
  Arrays inputs;
  inputs.reserve(kQOut);
  uint32_t present = 0;
  for (uint32_t i = 0; i < kQOut; ++i) {
    if (arrays[i]) {
      inputs.push_back(*arrays[i]);
      present |= bit(i);
    }
  }
  const bool tracing = arrays[kKPool] && is_tracing();
  for (uint32_t i = kKPool; i < kQOut; ++i) {
    if (arrays[i]) {
      append_dependencies(inputs, *arrays[i]);
      if (tracing) {
        check_traced_pool(call, RopeBuffer(i), *arrays[i]);
      }
    }
  }

  auto primitive = std::make_shared<RopePrimitive>(stream, call, present);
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
  if (arrays[kKPool]) {
    check_disjoint(call_, arrays, backend);
  }

  // A pool's output is its input's buffer whoever else holds it, so that no call copies a pool.
  const auto sources = output_sources();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const mx::array& source = *arrays[sources[i]];
    if (is_pool(i)) {
      outputs[i].copy_shared_buffer(source);
    } else {
      reuse_or_allocate(backend, source, inputs, outputs[i], outputs);
    }
    arrays[is_pool(i) ? size_t(sources[i]) : kQOut + i] = &outputs[i];
  }
  const auto holds_data = [&](RopeBuffer buffer) {
    return arrays[buffer] && arrays[buffer]->size() > 0;
  };
  if (!holds_data(kQ) && !holds_data(kK) && !holds_data(kV)) {
    return;
  }

  const RopePlan plan = plan_rope(call_, arrays, backend);
  const auto dispatch = [&](Kernel kernel, uint32_t buffers, uint32_t threadgroups) {
    std::array<Binding, kRopeBuffers> bindings;
    for (uint32_t i = 0; i < kRopeBuffers; ++i) {
      bindings[i] = binding(buffers & bit(i) ? arrays[i] : nullptr, i >= kKPool);
    }
    backend.launch(
        {.kernel = kernel,
         .format = format_of(*arrays[arrays[kQ] ? kQ : kK]),
         .options = plan.options,
         .args = bytes_of(plan.args),
         .bindings = bindings,
         .after = std::span(inputs).subspan(std::popcount(present_)),
         .threadgroups = threadgroups,
         .threads = plan.threads,
         .units = plan.args.locate.tokens,
         .bytes = plan.bytes},
        stream());
  };
  const auto& groups = plan.threadgroups;
  if (!plan.split) {
    return dispatch(Kernel::rope_fused, ~0u, groups[kPartQ] + groups[kPartK] + groups[kPartV]);
  }
  constexpr Kernel kKernels[kParts] = {Kernel::rope_q, Kernel::rope_k, Kernel::rope_v};
  for (uint32_t which = 0; which < kParts; ++which) {
    if (groups[which] > 0) {
      dispatch(kKernels[which], kBuffersOfPart[which], groups[which]);
    }
  }
}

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
  return kNames[size_t(call_.op)];
}

bool RopePrimitive::is_equivalent(const mx::Primitive& other) const {
  const auto& rope = static_cast<const RopePrimitive&>(other);
  return call_ == rope.call_ && present_ == rope.present_;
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

}  // namespace mlx_fused
