// grad, jvp and vmap of the members of the RoPE family that write no pool.
#include "csrc/core/errors.h"
#include "csrc/ops/rope/checks.h"
#include "csrc/ops/rope/primitive.h"

namespace mlx_fused::rope {

void RopePrimitive::refuse_if_writing(const char* transform) const {
  if (present_ & 1u << kKPool) {
    refuse(
        call_.name(), "This op writes its pools in place, so it does not support ", transform,
        "; rope and Rotary do");
  }
}

Arrays RopePrimitive::differentiate(
    const Arrays& primals,
    const Arrays& directions,
    const std::vector<int>& argnums,
    bool transpose) {
  refuse_if_writing("grad or jvp");
  RopeArrays arrays = by_buffer(primals);
  RopeCall call = call_;
  call.settings.args.sin_factor *= transpose ? -1.0f : 1.0f;
  Arrays results;
  for (size_t i = 0; i < argnums.size(); ++i) {
    const mx::array& primal = primals[argnums[i]];
    if (&primal == arrays[kAngles]) {
      refuse(
          call_.name(), "There is no gradient with respect to freqs; use mx.stop_gradient on them");
    }
    if (&primal == arrays[kQ]) {
      RopeArrays rotated = arrays;
      rotated[kQ] = &directions[transpose ? 0 : i];
      results.push_back(apply(call, rotated, stream())[0]);
    } else if (transpose) {
      results.push_back(mx::zeros_like(primal, stream()));  // Positions are integers.
    }
  }
  return results.empty() ? Arrays{mx::zeros_like(*arrays[kQ], stream())} : results;
}

Arrays RopePrimitive::jvp(
    const Arrays& primals, const Arrays& tangents, const std::vector<int>& argnums) {
  return differentiate(primals, tangents, argnums, false);
}

Arrays RopePrimitive::vjp(
    const Arrays& primals,
    const Arrays& cotangents,
    const std::vector<int>& argnums,
    const Arrays&) {
  return differentiate(primals, cotangents, argnums, true);
}

// The mapped axis is folded into the first axis: the sequences of rope, or the tokens of a Rotary.
Mapped RopePrimitive::vmap(const Arrays& inputs, const std::vector<int>& axes) {
  refuse_if_writing("vmap");
  const mx::Stream s = stream();
  RopeArrays arrays = by_buffer(inputs);
  const auto axis_of = [&](RopeBuffer buffer) { return axes[arrays[buffer] - inputs.data()]; };
  if (axis_of(kAngles) >= 0) {
    const auto one = [&](const Arrays& slices) { return apply(call_, by_buffer(slices), s); };
    return map_by_loop(one, inputs, axes, s);
  }

  const int size = batch_size(inputs, axes);
  const mx::array x = batch_first(*arrays[kQ], axis_of(kQ), size, s);
  const mx::array folded = mx::flatten(x, 0, 1, s);
  std::optional<mx::array> positions;
  if (const RopeBuffer given = arrays[kOffsets] ? kOffsets : kPositions; arrays[given]) {
    mx::array p = batch_first(*arrays[given], axis_of(given), size, s);
    if (call_.settings.axes > 0) {
      p = mx::swapaxes(p, 0, 1, s);
    } else {
      p = mx::broadcast_to(p.ndim() == 1 ? mx::expand_dims(p, 1, s) : p, {size, x.shape(1)}, s);
    }
    positions = mx::flatten(p, -2, -1, s);
    arrays[given] = &*positions;
  }
  arrays[kQ] = &folded;
  return {{mx::reshape(apply(call_, arrays, s)[0], x.shape(), s)}, {0}};
}

}  // namespace mlx_fused::rope
