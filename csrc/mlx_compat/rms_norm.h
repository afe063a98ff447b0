// Recognises mx.fast.rms_norm in a graph. It is one node on a GPU, and several on the CPU.
#pragma once

#include <optional>

#include "mlx/array.h"
#include "mlx/stream.h"

namespace mlx_fused {

namespace mx = mlx::core;

struct RmsNorm {
  mx::array input;
  std::optional<mx::array> weight;
  float eps;
  mx::Stream stream;
};

// The arguments, if `result` is a pending mx.fast.rms_norm. They have the dtype of the result.
std::optional<RmsNorm> match_rms_norm(const mx::array& result);

}  // namespace mlx_fused
