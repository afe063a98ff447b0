"""Compares every variant of a kernel that one use can reach with stock MLX."""

import mlx.core as mx

from .use import Use, error_of

# A few times what the kernels promise. Stock MLX may round the factors of a float32 product to
# 10 bits, so float32 is held no tighter than float16.
_TOLERANCE = {mx.bfloat16: 0.02, mx.float16: 0.004, mx.float32: 0.004}


def fault_of(use: Use) -> str | None:
    for ours, stock, plan, rounding in use.comparisons():
        try:
            with plan.forced():
                mx.eval(ours)
        except RuntimeError as error:  # As when a shader does not compile.
            return f"fails on this device ({str(error).splitlines()[0]})"
        errors = (error_of(*pair) for pair in zip(ours, stock, strict=True))
        if not all(error <= _TOLERANCE[use.dtype] + rounding for error in errors):
            return "disagrees with stock MLX on this device"
    return None
