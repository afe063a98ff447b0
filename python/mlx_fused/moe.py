"""The epilogue of a mixture-of-experts layer.

Each op is one launch, takes any strides, accumulates in float32 and changes no input. All work
under ``mx.compile``, ``mx.grad``, ``mx.jvp`` and ``mx.vmap``.
"""

import mlx.core as mx

from ._extension import ext as _ext
from ._ops.types import Stream as _Stream

__all__ = ["silu_mul", "weighted_sum", "weighted_sum_rms_norm"]


def silu_mul(gate: mx.array, up: mx.array, *, stream: _Stream = None) -> mx.array:
    """``silu(gate) * up``, for two arrays of one shape and dtype.

    Example:
        >>> gate, up = mx.split(mx.array([[0.0, 100.0, 5.0, 2.0]]), 2, axis=-1)
        >>> silu_mul(gate, up).tolist()
        [[0.0, 200.0]]
    """
    return _ext.silu_mul(gate, up, stream)


def weighted_sum(
    experts: mx.array,
    weights: mx.array,
    residual: mx.array | None = None,
    *,
    stream: _Stream = None,
) -> mx.array:
    """``residual + (experts * weights[..., None]).sum(-2)``, without the temporary.

    Args:
        experts: ``[..., S, N]``, the outputs of each token's S experts.
        weights: ``[..., S]``, in the dtype of ``experts`` or in float32.
        residual: ``[..., N]``, in the dtype of ``experts``.
        stream: Where to run.

    Returns:
        ``[..., N]``, in the dtype of ``experts``.

    Example:
        >>> weighted_sum(mx.array([[1.0, 2.0], [3.0, 4.0]]), mx.array([0.5, 2.0])).tolist()
        [6.5, 9.0]
    """
    return _ext.weighted_sum(experts, weights, residual, stream)


def weighted_sum_rms_norm(
    experts: mx.array,
    weights: mx.array,
    residual: mx.array,
    norm_weight: mx.array,
    eps: float,
    *,
    stream: _Stream = None,
) -> tuple[mx.array, mx.array]:
    """``weighted_sum``, and the RMSNorm of its result for the next layer.

    Args:
        experts: ``[..., S, N]``.
        weights: ``[..., S]``, in the dtype of ``experts`` or in float32.
        residual: ``[..., N]``, in the dtype of ``experts``.
        norm_weight: ``[N]``, in the dtype of ``experts`` or in float32.
        eps: Added to the mean of the squares.
        stream: Where to run.

    Returns:
        ``(residual, normed)``. The norm is of the new residual as it is returned, rounded.

    Example:
        >>> residual, normed = weighted_sum_rms_norm(
        ...     mx.ones((2, 4)), mx.array([1.0, 2.0]), mx.ones(4), mx.ones(4), 0.0
        ... )
        >>> residual.tolist(), normed.tolist()
        ([4.0, 4.0, 4.0, 4.0], [1.0, 1.0, 1.0, 1.0])
    """
    return _ext.weighted_sum_rms_norm(experts, weights, residual, norm_weight, eps, stream)
