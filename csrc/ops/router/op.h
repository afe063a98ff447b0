// From a router's logits to each token's experts and weights. python/mlx_fused/moe.py documents it.
#pragma once

#include "csrc/core/operands.h"
#include "kernels/router/args.h"

namespace mlx_fused::router {

// By binding index.
using Inputs = Operands<kIndices>;

// Returns the indices and the weights.
Arrays route(const Inputs& inputs, const Settings& settings, mx::Stream stream);

}  // namespace mlx_fused::router
