// What the Metal back end needs beyond the plain use of MLX's encoder.
#pragma once

#include "mlx/backend/metal/device.h"

namespace mlx_fused {

namespace mx = mlx::core;

// MLX adds up the sizes of the arrays that are bound, and commits its command buffer when the total
// passes a limit, so a large pool would cause a commit in every layer. It leaves out a buffer that
// it has seen already, and set_buffer shows it one without counting. The array still has to be
// bound afterwards, since only that tracks hazards within a command buffer.
inline void leave_out_of_commit_limit(
    mx::metal::CommandEncoder& encoder, const mx::array& x, int index) {
  encoder.set_buffer(static_cast<const MTL::Buffer*>(x.buffer().ptr()), index, x.offset());
}

}  // namespace mlx_fused
