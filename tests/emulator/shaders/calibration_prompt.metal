// MLX's attention for prompts, whose function constants share names with those of sdpa_vector.h.
#include "mlx/backend/metal/kernels/utils.h"

#include "mlx/backend/metal/kernels/steel/attn/kernels/steel_attention.h"

// clang-format off
instantiate_kernel("attention_float32", attention, float, 32, 16, 64, 64, 4, 1)
instantiate_kernel("attention_float16", attention, half, 32, 16, 64, 64, 4, 1)
instantiate_kernel("attention_bfloat16", attention, bfloat, 32, 16, 64, 64, 4, 1)
    // clang-format on
