#include "csrc/accelerate/pattern.h"

#include <map>

#include "csrc/mlx_compat/graph.h"
#include "csrc/mlx_compat/rms_norm.h"
#include "csrc/ops/rope/primitive.h"

namespace mlx_fused {
namespace {

using namespace rope;

const RopePrimitive* pending_rope(const mx::array& x) {
  const auto* node = is_pending(x) ? dynamic_cast<const RopePrimitive*>(&x.primitive()) : nullptr;
  return node && node->call().op == RopeOp::rope && x.ndim() == 4 ? node : nullptr;
}

// The caller holds the GIL. Never destroyed: MLX's allocator may go first.
const mx::array& ones(int size) {
  static auto& by_size = *new std::map<int, mx::array>;
  auto found = by_size.find(size);
  if (found == by_size.end()) {
    found = by_size.emplace(size, mx::array(std::vector(size, 1.0f).begin(), {size})).first;
  }
  return found->second;
}

uintptr_t id_of(const mx::array* x) { return x ? x->id() : 0; }

}  // namespace

std::optional<Rotated> Rotated::match(const mx::array& x) {
  const RopePrimitive* node = pending_rope(x);
  if (!node) {
    return std::nullopt;
  }
  const RopeArrays arrays = node->by_buffer(x.inputs());
  if (arrays[kQNorm]) {
    return std::nullopt;
  }
  return Rotated{
      x.id(),
      x.primitive().stream(),
      {node->call().settings, *arrays[kAngles]},
      {node->call().first_position, arrays[kOffsets]},
      *arrays[kQ]};
}

std::optional<Rotated> Rotated::match_then_norm(const mx::array& x, const mx::array& normed) {
  std::optional<Rotated> rotated = match(x);
  if (!rotated || rotated->rotary.settings.args.cos_factor != 1) {
    return std::nullopt;
  }
  const std::optional<float> eps = match_weightless_rms_norm(normed, x);
  if (!eps) {
    return std::nullopt;
  }
  rotated->norm = &ones(x.shape(-1));
  rotated->norm_eps = *eps;
  return rotated;
}

bool Rotated::rotates_as(const Rotated& other) const {
  return stream == other.stream && rotary.settings == other.rotary.settings &&
      rotary.angles.id() == other.rotary.angles.id() && offset.value == other.offset.value &&
      id_of(offset.array) == id_of(other.offset.array);
}

void Rotated::absorb_norm(float only_eps) {
  // Models go from [B, L, H, D] to [B, H, L, D] either before the norm or after it.
  static const std::vector kSwapped = {0, 2, 1, 3};
  const bool swapped = is_pending_transpose(source, kSwapped);
  const mx::array& normed = swapped ? source.inputs()[0] : source;
  const RopePrimitive* node = pending_rope(normed);
  if (norm || !node || (only_eps >= 0 && node->call().norm_eps != only_eps)) {
    return;
  }
  const RopeArrays arrays = node->by_buffer(normed.inputs());
  if (arrays[kQNorm]) {
    norm = arrays[kQNorm];
    norm_eps = node->call().norm_eps;
    source = swapped ? mx::swapaxes(*arrays[kQ], 1, 2, stream) : *arrays[kQ];
  }
}

}  // namespace mlx_fused
