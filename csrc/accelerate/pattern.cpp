#include "csrc/accelerate/pattern.h"

#include "csrc/rope/lineage.h"
#include "csrc/rope/primitive.h"

namespace mlx_fused {
namespace {

const RopePrimitive* pending_rope(const mx::array& x) {
  const auto* rope = is_pending(x) ? dynamic_cast<const RopePrimitive*>(&x.primitive()) : nullptr;
  return rope && rope->call().op == RopeOp::rope && x.ndim() == 4 ? rope : nullptr;
}

// Models go from [B, L, H, D] to [B, H, L, D] either before the norm or after it.
bool is_pending_head_swap(const mx::array& x) {
  return is_pending(x) && is_named(x, "Transpose") &&
      static_cast<const mx::Transpose&>(x.primitive()).state() == std::vector{0, 2, 1, 3};
}

uintptr_t id_of(const mx::array* x) { return x ? x->id() : 0; }

}  // namespace

std::optional<Rotated> Rotated::match(const mx::array& x) {
  const RopePrimitive* rope = pending_rope(x);
  if (!rope) {
    return std::nullopt;
  }
  const RopeArrays arrays = rope->by_buffer(x.inputs());
  if (arrays[kQNorm]) {
    return std::nullopt;
  }
  return Rotated{
      x.primitive().stream(),
      {rope->call().rotation, *arrays[kAngles]},
      {rope->call().first_position, arrays[kPositions]},
      *arrays[kQ]};
}

bool Rotated::rotates_as(const Rotated& other) const {
  return stream == other.stream && rotary.rotation == other.rotary.rotation &&
      rotary.angles.id() == other.rotary.angles.id() && offset.value == other.offset.value &&
      id_of(offset.array) == id_of(other.offset.array);
}

void Rotated::absorb_norm(float only_eps) {
  const bool swapped = is_pending_head_swap(source);
  const mx::array& normed = swapped ? source.inputs()[0] : source;
  const RopePrimitive* rope = pending_rope(normed);
  if (!rope || (only_eps >= 0 && rope->call().norm_eps != only_eps)) {
    return;
  }
  const RopeArrays arrays = rope->by_buffer(normed.inputs());
  if (arrays[kQNorm]) {
    norm = arrays[kQNorm];
    norm_eps = rope->call().norm_eps;
    source = swapped ? mx::swapaxes(*arrays[kQ], 1, 2, stream) : *arrays[kQ];
  }
}

}  // namespace mlx_fused
