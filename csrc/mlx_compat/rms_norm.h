// Recognises mx.fast.rms_norm in a graph. It is one node on a GPU, and several on the CPU.
#pragma once

#include <optional>

#include "mlx/array.h"

namespace mlx_fused {

namespace mx = mlx::core;

// The epsilon, if `result` is the pending mx.fast.rms_norm(x, None, eps).
std::optional<float> match_weightless_rms_norm(const mx::array& result, const mx::array& x);

}  // namespace mlx_fused
