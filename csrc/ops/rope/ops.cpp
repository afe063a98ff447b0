#include "csrc/ops/rope/ops.h"

#include "csrc/core/checks.h"
#include "csrc/ops/rope/checks.h"
#include "csrc/ops/rope/primitive.h"

namespace mlx_fused::rope {
namespace {

// Collects a call. The arrays have to outlive it.
struct Builder {
  Builder(RopeOp op, const Rotary& rotary) : call{op, rotary.settings} {
    arrays[kAngles] = &rotary.angles;
  }

  void add(const Update& update) {
    call.heads_first = update.heads_first;
    arrays[kK] = &update.k;
    arrays[kV] = &update.v;
    for (const PoolBindings& to : kPools) {
      const Pool& pool = to.input == kK ? update.k_pool : update.v_pool;
      arrays[to.rows] = pool.rows;
      arrays[to.scales] = pool.scales;
      arrays[to.biases] = pool.biases;
    }
    arrays[kKRecent] = update.recent.k;
    arrays[kVRecent] = update.recent.v;
    arrays[kRecentSlots] = update.recent.slots;
    call.has_hadamard_in_values = update.recent.has_hadamard_in_values;
  }

  void add(const Norms& norms) {
    call.norm_eps = checked_eps(call.name(), "norm_eps", norms.eps);
    arrays[kQNorm] = norms.q;
    arrays[kKNorm] = norms.k;
  }

  void add(Offset offset) {
    call.first_position = offset.value;
    arrays[kOffsets] = offset.array;
  }

  Arrays apply(mx::Stream stream) const { return RopePrimitive::apply(call, arrays, stream); }

  RopeCall call;
  RopeArrays arrays = {};
};

const Rotary& no_rotation() {
  // Never destroyed: MLX's allocator may go first.
  static const Rotary& none = *new Rotary(rotary_from_freqs({}, {}, 0, false, 1.0, 1.0));
  return none;
}

double checked_base(const char* op, const char* name, double base) {
  if (!(base > 0) || !std::isnormal(base)) {
    refuse(op, name, " must be positive and finite, but got ", base);
  }
  return base;
}

void check_exactly_one(const char* op, const char* names, bool first, bool second) {
  if (first == second) {
    refuse(op, "Exactly one of ", names, " must be given, but got ", first ? "both" : "neither");
  }
}

void check_stated(const char* name, std::optional<int64_t> stated, const char* source, int actual) {
  if (stated && *stated != actual) {
    refuse(
        "rope_pool_fused", name, " must be ", actual, ", as in the shape of ", source, ", but got ",
        *stated);
  }
}

}  // namespace

Arrays rope_pool_fused(
    const mx::array& q,
    const Update& update,
    const mx::array& positions,
    const mx::array& slots,
    const StatedSizes& sizes,
    std::optional<double> rope_base,
    const Rotary* rotary,
    const Norms& norms,
    mx::Stream stream) {
  constexpr const char* kOp = "rope_pool_fused";
  check_exactly_one(kOp, "rope_base and rotary", rope_base.has_value(), rotary != nullptr);
  std::optional<Rotary> from_base;
  if (rope_base) {
    // A head that this does not fit is refused with the other shapes.
    const int dims = q.ndim() == 3 ? std::min(q.shape(2), kMaxHeadSize) / 2 * 2 : 0;
    from_base = rotary_from_base(dims, checked_base(kOp, "rope_base", *rope_base), false, 1.0);
  }
  Builder builder(RopeOp::rope_pool_fused, rotary ? *rotary : *from_base);
  builder.call.whole_head = rope_base.has_value();
  builder.arrays[kQ] = &q;
  builder.arrays[kPositions] = &positions;
  builder.arrays[kSlots] = &slots;
  builder.add(update);
  builder.add(norms);
  Arrays outputs = builder.apply(stream);
  check_stated("head_dim", sizes.head_dim, "q", q.shape(2));
  check_stated("num_qo_heads", sizes.num_qo_heads, "q", q.shape(1));
  check_stated("num_kv_heads", sizes.num_kv_heads, "k", update.k.shape(1));
  return outputs;
}

mx::array apply_rotary(
    const Rotary& rotary, const mx::array& x, const mx::array& positions, mx::Stream stream) {
  Builder builder(RopeOp::rotary, rotary);
  builder.arrays[kQ] = &x;
  builder.arrays[kPositions] = &positions;
  return builder.apply(stream)[0];
}

mx::array rope(
    const mx::array& a,
    int64_t dims,
    bool traditional,
    std::optional<double> base,
    double scale,
    Offset offset,
    const mx::array* freqs,
    mx::Stream stream) {
  constexpr const char* kOp = "rope";
  check_exactly_one(kOp, "base and freqs", base.has_value(), freqs != nullptr);
  if (dims <= 0 || dims % 2 != 0 || dims > kMaxHeadSize) {
    refuse(kOp, "dims must be even, positive and at most ", kMaxHeadSize, ", but got ", dims);
  }
  if (!std::isfinite(scale)) {
    refuse(kOp, "scale must be finite, but got ", scale);
  }
  if (freqs) {
    check_shape(kOp, "freqs", *freqs, {int(dims / 2)}, "one for each pair");
  }
  // The kernel's sequence axes cover all but the last three.
  if (a.ndim() > kMaxAxes + 3) {
    const mx::array flat = mx::flatten(a, 1, -3, stream);
    return mx::reshape(
        rope(flat, dims, traditional, base, scale, offset, freqs, stream), a.shape(), stream);
  }
  std::optional<mx::array> widened;
  if (offset.array) {
    const mx::Dtype dtype = offset.array->dtype();
    if (!mx::issubdtype(dtype, mx::integer)) {
      refuse(kOp, "offset must be an integer, but got ", dtype);
    }
    if (dtype.size() < 4 || dtype == mx::uint64) {
      offset.array = &widened.emplace(mx::astype(*offset.array, mx::int64, stream));
    }
  }

  const Rotary rotary = freqs
      ? rotary_from_lazy_freqs(mx::astype(*freqs, mx::float32, stream), traditional, scale)
      : rotary_from_base(int(dims), checked_base(kOp, "base", *base), traditional, scale);
  Builder builder(RopeOp::rope, rotary);
  builder.arrays[kQ] = &a;
  builder.add(offset);
  return builder.apply(stream)[0];
}

Arrays append_kv(
    const Update& update, const Batch& batch, const Rotary* rotary, mx::Stream stream) {
  Builder builder(RopeOp::append_kv, rotary ? *rotary : no_rotation());
  builder.arrays[kSeqlens] = &batch.seqlens;
  builder.arrays[kCuSeqlens] = &batch.cu_seqlens;
  builder.arrays[kBlockTable] = batch.block_table;
  builder.add(update);
  return builder.apply(stream);
}

Arrays rope_cache(
    const mx::array& q,
    const Update& update,
    Offset offset,
    Destination destination,
    const Rotary& rotary,
    const Norms& norms,
    const Biases& biases,
    mx::Stream stream) {
  Builder builder(RopeOp::rope_cache, rotary);
  builder.call.first_index = destination.index;
  builder.arrays[kSlots] = destination.slots;
  std::ranges::copy(biases, &builder.arrays[kQBias]);
  builder.arrays[kQ] = &q;
  builder.add(offset);
  builder.add(update);
  builder.add(norms);
  return builder.apply(stream);
}

Arrays write_slots(const Update& update, const mx::array& slots, mx::Stream stream) {
  Builder builder(RopeOp::rope_cache, no_rotation());
  builder.arrays[kSlots] = &slots;
  builder.add(update);
  return builder.apply(stream);
}

}  // namespace mlx_fused::rope
