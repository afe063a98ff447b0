"""The step of a gated delta layer."""

from collections.abc import Sequence
from typing import Any, Literal

import mlx.core as mx

from .._extension import ext
from .types import Stream


def gated_delta_step(
    qkv: mx.array | Sequence[mx.array],
    a: mx.array,
    b: mx.array,
    z: mx.array,
    conv_state: mx.array | Sequence[mx.array] | None,
    state: mx.array | None,
    *,
    conv_weight: mx.array | Sequence[mx.array],
    A_log: mx.array,
    dt_bias: mx.array,
    norm_weight: mx.array,
    key_heads: int,
    norm_eps: float = 1e-6,
    qk_eps: float = 1e-6,
    gate: Literal["silu", "sigmoid"] = "silu",
    beta_scale: float = 1.0,
    lower_bound: float | None = None,
    mask: mx.array | None = None,
    stream: Stream = None,
) -> tuple[mx.array, Any, mx.array]:
    """All that a gated delta layer does between its projections, in one launch.

    That is the causal convolution and its SiLU, the L2 norms of Q and K, the scale ``Dk ** -0.5``,
    the gates, the recurrence and the gated RMSNorm, all in float32. It takes a sequence's tokens
    one after another, so it is for decoding and verifying. It changes no input.

    Args:
        qkv: ``[B, T, C]``, with the channels of ``Hk`` queries, of as many keys, and of ``Hv``
            values. It may be a tuple of those three, and then ``conv_weight`` and both convolution
            states are tuples too. T is 1 to 4,096, a key has up to 256 features, and a value 512.
        a: ``[B, T, Hv]``, or ``[B, T, Hv, Dk]`` for a gate on each feature. The state decays by
            ``exp(-exp(A_log) * softplus(a + dt_bias))``.
        b: ``[B, T, Hv]``. The rate of the update is ``beta_scale * sigmoid(b)``.
        z: ``[B, T, Hv, Dv]`` or ``[B, T, Hv * Dv]``, the gate of the result.
        conv_state: ``[B, W - 1, C]``, the last inputs. ``None`` stands for zeros.
        state: ``[B, Hv, Dv, Dk]``, in float32. ``None`` stands for zeros.
        conv_weight: ``[C, W, 1]`` or ``[C, W]``, for up to 8 taps. It and ``conv_state`` have the
            dtype of ``qkv``. The other arrays may have any floating dtype.
        A_log: ``[Hv]``.
        dt_bias: ``[Hv]``, or ``[Hv, Dk]`` for a gate on each feature.
        norm_weight: ``[Dv]``.
        key_heads: ``Hk``, which must divide ``Hv``.
        norm_eps: Added to the mean of the result's squares.
        qk_eps: Added to the sum of a query's squares, and of a key's.
        gate: The function of ``z`` that multiplies the normalised result.
        beta_scale: 2 allows negative eigenvalues.
        lower_bound: Makes the decay ``exp(lower_bound * sigmoid(exp(A_log) * (a + dt_bias)))``.
        mask: ``[B, T]``. A token that is ``False`` changes neither state, and its result is zero.
        stream: Where to run.

    Returns:
        ``(out, conv_state, state)``. ``out`` has the shape of ``z`` and the dtype of ``qkv``.

    Example:
        >>> gates, ones = mx.zeros((1, 1, 2)), mx.ones(2)
        >>> out, conv_state, state = gated_delta_step(
        ...     mx.ones((1, 1, 32)), gates, gates, mx.ones((1, 1, 16)), None, None, key_heads=1,
        ...     conv_weight=mx.ones((32, 4)), A_log=ones, dt_bias=ones, norm_weight=mx.ones(8),
        ... )
        >>> out.shape, conv_state.shape, state.shape
        ((1, 1, 16), (1, 3, 32), (1, 2, 8, 8))
    """
    return ext.gated_delta_step(
        qkv, a, b, z, conv_state, state, conv_weight, A_log, dt_bias, norm_weight, key_heads,
        norm_eps, qk_eps, gate, beta_scale, lower_bound, mask, stream,
    )  # fmt: skip
