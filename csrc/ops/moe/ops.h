// The mixture-of-experts epilogue. python/mlx_fused/moe.py documents it.
#pragma once

#include "csrc/core/primitive.h"

namespace mlx_fused::moe {

mx::array silu_mul(const mx::array& gate, const mx::array& up, mx::Stream stream);

// `residual` may be null.
mx::array weighted_sum(
    const mx::array& experts,
    const mx::array& weights,
    const mx::array* residual,
    mx::Stream stream);

// Returns the new residual and its RMSNorm.
Arrays weighted_sum_rms_norm(
    const mx::array& experts,
    const mx::array& weights,
    const mx::array& residual,
    const mx::array& norm_weight,
    double eps,
    mx::Stream stream);

// Returns the sum and its RMSNorm.
Arrays add_rms_norm(
    const mx::array& x,
    const mx::array& residual,
    const mx::array& weight,
    double eps,
    mx::Stream stream);

}  // namespace mlx_fused::moe
