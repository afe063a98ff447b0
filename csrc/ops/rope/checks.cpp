#include "csrc/ops/rope/checks.h"

#include "csrc/core/checks.h"
#include "csrc/paged/checks.h"

namespace mlx_fused::rope {
namespace {

constexpr int kLog2MaxElements = 33;

// The norm and quantization need all lanes of a head in one threadgroup.
constexpr int kMaxSharedHeadSize = 1024;

class Checker {
 public:
  Checker(const RopeCall& call, const RopeArrays& arrays)
      : call_(call),
        arrays_(arrays),
        op_(call.name()),
        lead_name_(call.name(arrays[kQ] ? kQ : kK)),
        lead_(*arrays[arrays[kQ] ? kQ : kK]) {}

  void check() const {
    check_floating(op_, lead_name_, lead_);
    check_inputs();
    check_rotation();
    check_norms();
    check_biases();
    if (arrays_[kKPool]) {
      check_pools();
    }
    switch (call_.locator()) {
      case kListed:
        return check_listed();
      case kSequential:
        return check_sequential();
      case kRagged:
        return check_batch();
    }
  }

 private:
  int head_size() const { return lead_.shape(-1); }

  void check_inputs() const {
    const bool sequential = call_.locator() == kSequential;
    for (RopeBuffer buffer : {kQ, kK, kV}) {
      const mx::array* x = arrays_[buffer];
      if (!x) {
        continue;
      }
      const char* name = call_.name(buffer);
      if (call_.op != RopeOp::rope) {
        check_rank(
            op_, name, *x, sequential ? 4 : 3,
            sequential ? "[batch, heads, tokens, head size]" : "[tokens, heads, head size]");
      } else if (x->ndim() < 3) {
        refuse(op_, name, " must have at least 3 dimensions, but got shape ", x->shape());
      }
      check_dtype(op_, name, *x, lead_name_, lead_.dtype());
      check_size(op_, name, x->shape(), kLog2MaxElements);
      if (x->shape(-1) > kMaxHeadSize) {
        refuse(
            op_, name, " must have a head size of at most ", kMaxHeadSize, ", but got ",
            x->shape(-1));
      }
    }
    if (!arrays_[kK]) {
      return;
    }
    const mx::array& k = *arrays_[kK];
    mx::Shape shape = lead_.shape();
    shape[1] = k.shape(1);
    check_shape(op_, "k", k, shape, "with the tokens and head size of q");
    shape.back() = arrays_[kV]->shape(-1);
    check_shape(op_, "v", *arrays_[kV], shape, "with the tokens and heads of k");
  }

  void check_rotation() const {
    const RotarySettings& r = call_.settings;
    if (call_.whole_head && r.dims != head_size()) {
      refuse(
          op_,
          "With rope_base the head size must be even, and stay the same under shapeless "
          "compile, but got ",
          head_size(), "; rotary=Rotary(dims, ...) rotates part of a head");
    }
    if (int64_t(r.start) + r.dims > head_size()) {
      refuse(
          op_, "The rotation's start + dims must not exceed the head size of ", lead_name_, " (",
          head_size(), "), but got start ", r.start, " and dims ", r.dims);
    }
    if (r.source == kFreqs) {
      check_shape(op_, "freqs", *arrays_[kAngles], {r.dims / 2}, "one for each pair");
    }
    if (r.axes > 0 && call_.locator() != kListed) {
      refuse(
          op_,
          "rotary must have one position for each token, but got one with axes; pass "
          "[axes, T] positions to rope_pool_fused instead");
    }
  }

  void check_norms() const {
    for (RopeBuffer buffer : {kQNorm, kKNorm}) {
      if (const mx::array* weights = arrays_[buffer]) {
        check_shape(op_, call_.name(buffer), *weights, {head_size()}, "the head size");
        check_weights_dtype(op_, call_.name(buffer), *weights, lead_name_, lead_.dtype());
        check_shared_head(call_.name(buffer), head_size());
      }
    }
  }

  void check_biases() const {
    for (const auto& [input, buffer] : {std::pair(kQ, kQBias), {kK, kKBias}, {kV, kVBias}}) {
      if (const mx::array* bias = arrays_[buffer]) {
        const mx::Shape shape = {arrays_[input]->shape(1) * arrays_[input]->shape(-1)};
        check_shape(op_, call_.name(buffer), *bias, shape, "the heads times their size");
        check_dtype(op_, call_.name(buffer), *bias, lead_name_, lead_.dtype());
      }
    }
  }

  void check_shared_head(const char* name, int size) const {
    if (size > kMaxSharedHeadSize) {
      refuse(op_, name, " needs a head size of at most ", kMaxSharedHeadSize, ", but got ", size);
    }
  }

  void check_pools() const {
    const PoolRules rules = {
        op_,           call_.heads_first, call_.op == RopeOp::rope_pool_fused, *arrays_[kKPool],
        lead_.dtype(), lead_name_};
    for (const PoolBindings& pool : kPools) {
      const mx::array& input = *arrays_[pool.input];
      const char* why = pool.input == kK
          ? "with the heads and head size of k"
          : "with the slots of the K pool and the heads and head size of v";
      check_pool(
          rules, pool.in(arrays_),
          {call_.name(pool.rows), call_.name(pool.scales), call_.name(pool.biases)},
          {input.shape(1), input.shape(-1), why});
      if (arrays_[pool.scales]) {
        check_shared_head(call_.name(pool.rows), input.shape(-1));
      }
      if (const mx::array* recent = arrays_[pool.recent]) {
        const char* name = call_.name(pool.recent);
        check_pool(
            {op_, false, false, *arrays_[kKRecent], lead_.dtype(), lead_name_}, {recent},
            {name, name, name}, {input.shape(1), input.shape(-1), why});
        if (!arrays_[pool.scales]) {
          refuse(op_, "Only a quantized pool can have a recent one, but got a plain one");
        }
      }
    }
  }

  void check_listed() const {
    const int tokens = lead_.shape(0);
    const int axes = call_.settings.axes;
    const mx::array& positions = *arrays_[kPositions];
    check_index_dtype(op_, "positions", positions);
    if (axes == 0) {
      check_shape(op_, "positions", positions, {tokens}, "one for each token");
    } else if (positions.ndim() != 2 || positions.shape(0) < axes || positions.shape(1) != tokens) {
      refuse(
          op_, "positions must have shape ", mx::Shape{axes, tokens},
          ", a row for each of the rotation's axes, but got ", positions.shape());
    }
    if (const mx::array* slots = arrays_[kSlots]) {
      check_index_dtype(op_, "slots", *slots);
      check_shape(op_, "slots", *slots, {tokens}, "one for each token");
    }
  }

  void check_sequential() const {
    const int batch = lead_.shape(0);
    if (const mx::array* offset = arrays_[kOffsets]) {
      check_index_dtype(op_, "offset", *offset);
      if (offset->ndim() > 1 || (offset->size() != 1 && offset->size() != size_t(batch))) {
        refuse(
            op_, "offset must be a scalar or have shape ", mx::Shape{batch},
            ", one for each sequence, but got ", offset->shape());
      }
    }
    for (RopeBuffer buffer : {kSlots, kRecentSlots}) {
      if (const mx::array* slots = arrays_[buffer]) {
        check_index_dtype(op_, call_.name(buffer), *slots);
        check_shape(op_, call_.name(buffer), *slots, {batch, lead_.shape(2)}, "one for each token");
      }
    }
    if (const mx::array* cache = arrays_[kKPool]; cache && !arrays_[kSlots]) {
      const int64_t end = int64_t(call_.first_index) + lead_.shape(2);
      if (cache->shape(0) != batch || call_.first_index < 0 || end > cache->shape(2)) {
        refuse(
            op_, "The cache must have ", batch, " sequences with rows ", call_.first_index, " to ",
            end, ", but got shape ", cache->shape());
      }
    }
  }

  void check_batch() const {
    const mx::array& seqlens = *arrays_[kSeqlens];
    check_ragged(op_, "seqlens", seqlens, arrays_[kCuSeqlens], arrays_[kBlockTable]);
    if (!arrays_[kBlockTable] && arrays_[kKPool]->shape(0) < seqlens.shape(0)) {
      refuse(
          op_, "Without a block_table, k_cache must have a block for each of the ",
          seqlens.shape(0), " sequences, but got shape ", arrays_[kKPool]->shape());
    }
  }

  const RopeCall& call_;
  const RopeArrays& arrays_;
  const char* const op_;
  // The input that the others are compared with.
  const char* const lead_name_;
  const mx::array& lead_;
};

}  // namespace

void check_call(const RopeCall& call, const RopeArrays& arrays) { Checker(call, arrays).check(); }

}  // namespace mlx_fused::rope
