"""The sum with the residual, and the norm that follows it."""

import mlx.core as mx

from .._extension import ext
from .types import Stream


def add_rms_norm(
    x: mx.array, residual: mx.array, weight: mx.array, eps: float, *, stream: Stream = None
) -> tuple[mx.array, mx.array]:
    """``x + residual`` and its RMSNorm, in one launch.

    It takes any strides, and works under ``mx.compile``, ``mx.grad``, ``mx.jvp`` and ``mx.vmap``.

    Args:
        x: ``[..., N]``.
        residual: Of the same shape and dtype.
        weight: ``[N]``, in the dtype of ``x`` or in float32.
        eps: Added to the mean of the squares.
        stream: Where to run.

    Returns:
        ``(sum, normed)``, in the dtype of ``x``. The norm is of the sum as it is returned, rounded.

    Example:
        >>> total, normed = add_rms_norm(mx.ones(2), mx.array([3.0, -5.0]), mx.ones(2), 0.0)
        >>> total.tolist(), normed.tolist()
        ([4.0, -4.0], [1.0, -1.0])
    """
    return ext.add_rms_norm(x, residual, weight, eps, stream)
