// Reads a rotation, and the norm and the gain that go with it, out of what a model has built.
#pragma once

#include <cmath>
#include <map>

#include "csrc/accelerate/step.h"
#include "csrc/mlx_compat/rms_norm.h"
#include "csrc/ops/rope/ops.h"

namespace mlx_fused {

// A call of mx.fast.rope on [B, H, L, D] heads. On the CPU its graph is some thirty nodes, which
// keep neither the base nor the number of rotated features.
struct RopeCall {
  mx::array input;
  mx::array result;
  rope::Rotary rotary;
  int64_t first_position;
  std::optional<mx::array> offsets;
  bool is_fused = false;
};

// Nothing while the host cannot read the frequencies, or if the op has no use for them. The stock
// rotation then evaluates them, so a later step finds them ready.
inline std::optional<rope::Rotary> rotary_of(
    const mx::array& freqs, bool traditional, double scale) {
  constexpr size_t kMost = 4096;                     // More than the layers of a few models have.
  using Known = std::pair<mx::array, rope::Rotary>;  // The array keeps its id taken.
  // The caller holds the GIL. Never destroyed: MLX's allocator may go first.
  static auto& known = *new std::map<std::tuple<uintptr_t, bool, double>, Known>;
  const std::tuple key = {freqs.id(), traditional, scale};
  if (const auto found = known.find(key); found != known.end()) {
    return found->second.second;
  }
  if (!freqs.is_available() || freqs.dtype() != mx::float32) {
    return std::nullopt;
  }
  std::vector<double> divisors(freqs.size());
  for (size_t i = 0; i < divisors.size(); ++i) {
    divisors[i] = freqs.data<float>()[int64_t(i) * freqs.strides(0)];
    if (!std::isfinite(scale / divisors[i])) {
      return std::nullopt;
    }
  }
  if (known.size() >= kMost) {
    known.clear();
  }
  const Known fresh = {freqs, rope::rotary_from_freqs(divisors, {}, 0, traditional, scale, 1.0)};
  return known.emplace(key, fresh).first->second.second;
}

// The stand-in for mx.fast.rope, which leaves a RopeCall.
inline nb::object note_rope(Step& step, const PythonCall& stock) {
  nb::object result = stock.run();  // It has checked the arguments.
  const auto given =
      stock.read({"a", "dims", "traditional", "base", "scale", "offset", "freqs", "stream"});
  if (!given) {
    return result;
  }
  const auto& [a, dims, traditional, base, scale, offset, freqs, stream] = *given;
  const mx::array *x = as_array(a), *offsets = as_array(offset);
  const bool is_traditional = traditional.is(Py_True);
  double factor = 0, number = 0;
  int64_t first = 0;
  if (!x || x->ndim() != 4 || !PyBool_Check(traditional.ptr()) || !nb::try_cast(scale, factor) ||
      !std::isfinite(factor) || !(offsets || nb::try_cast(offset, first, false))) {
    return result;
  }
  std::optional<rope::Rotary> rotary;
  if (const mx::array* divisors = as_array(freqs)) {
    step.observe("needs_evaluated", freqs);
    rotary = rotary_of(*divisors, is_traditional, factor);
  } else if (nb::try_cast(base, number) && number > 0 && std::isnormal(number)) {
    rotary = rope::rotary_from_base(nb::cast<int>(dims), number, is_traditional, factor);
  }
  if (rotary) {
    step.add_note(
        RopeCall{
            *x, *as_array(result), *rotary, first,
            offsets ? std::optional(*offsets) : std::nullopt});
  }
  return result;
}

// What one op can do to queries or keys: a norm, then a rotation with a gain.
struct Rotation {
  // It begins as the call alone, with the gain that YaRN and LongRoPE apply just before.
  explicit Rotation(RopeCall& call)
      : call(call),
        stream(call.result.primitive().stream()),
        rotary(call.rotary),
        source(call.input) {
    const auto gain = match_gain(source, rotary.settings.dims);
    if (gain && source.primitive().stream() == stream) {
      source = gain->first;
      rotary.settings.args.cos_factor = rotary.settings.args.sin_factor = gain->second;
    }
  }

  // Takes in a norm of the call's result, as Llama 4 has, if it has no weights. A rotation keeps a
  // head's length, so that norm can just as well come first.
  bool add_norm_after(const RmsNorm& after) {
    norm = after;
    return !after.weight && rotary.settings.args.cos_factor == 1 && after.stream == stream;
  }

  // Takes in the norm that gave the source, if there is one and `other` has no other epsilon.
  void add_norm_before(const Rotation& other) {
    // Models go from [B, L, H, D] to [B, H, L, D] either before the norm or after it.
    static const std::vector kSwapped = {0, 2, 1, 3};
    const bool swapped = is_pending_transpose(source, kSwapped);
    const auto before = norm ? std::nullopt : match_rms_norm(swapped ? source.inputs()[0] : source);
    if (before && before->stream == stream && (!other.norm || other.norm->eps == before->eps)) {
      norm = before;
      source = swapped ? mx::swapaxes(norm->input, 1, 2, stream) : norm->input;
    }
  }

  // Null without a norm.
  const mx::array* weight() const {
    static auto& ones = *new std::map<int, mx::array>;  // Kept as `known` is above.
    if (!norm || norm->weight) {
      return norm ? &*norm->weight : nullptr;
    }
    const int size = source.shape(3);
    if (!ones.contains(size)) {
      ones.emplace(size, mx::array(std::vector(size, 1.0f).begin(), {size}));
    }
    return &ones.at(size);
  }

  bool turns_as(const Rotation& other) const {
    return stream == other.stream && rotary.settings == other.rotary.settings &&
        rotary.angles.id() == other.rotary.angles.id() &&
        call.first_position == other.call.first_position &&
        id_of(call.offsets) == id_of(other.call.offsets);
  }

  RopeCall& call;
  mx::Stream stream;
  rope::Rotary rotary;
  mx::array source;
  std::optional<RmsNorm> norm;
};

}  // namespace mlx_fused
