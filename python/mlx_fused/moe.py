"""The ops of a mixture-of-experts layer.

``route`` and ``experts`` are the whole layer of a decoding step. The others are the epilogue of
stock products, and also work under ``mx.grad``, ``mx.jvp`` and ``mx.vmap``. All take any strides,
accumulate in float32, change no input and work under ``mx.compile``.
"""

from collections.abc import Sequence as _Sequence
from typing import Literal as _Literal

import mlx.core as mx

from ._extension import ext as _ext
from ._ops.types import Projection as _Projection
from ._ops.types import Stream as _Stream

__all__ = ["experts", "route", "silu_mul", "weighted_sum", "weighted_sum_rms_norm"]


def route(
    logits: mx.array,
    top_k: int,
    *,
    score: _Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax",
    normalize: bool = False,
    eps: float = 0.0,
    scale: float = 1.0,
    expert_scale: mx.array | None = None,
    logit_bias: mx.array | None = None,
    bias: mx.array | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_top: int = 2,
    dropped_score: float | None = None,
    stream: _Stream = None,
) -> tuple[mx.array, mx.array]:
    """Choose each token's experts, and give them their weights, in one launch.

    The experts are always distinct and in range. A tie goes to the lower index, and NaN counts as
    the highest score, so that it shows in the weights.

    Args:
        logits: ``[..., E]``, for up to 2,048 experts.
        top_k: How many experts to choose.
        score: What turns the logits into scores, which become the weights.
        normalize: Divide the chosen scores by their sum plus ``eps``. With ``"softmax"``, that is
            the softmax of the chosen logits alone.
        eps: See ``normalize``.
        scale: A factor for all weights.
        expert_scale: ``[E]``, a factor for each expert's weight.
        logit_bias: ``[E]``, added to the logits first.
        bias: ``[E]``, added to the scores for the choice, but not for the weights.
        groups: Up to 32 equal runs of experts.
        top_groups: How many groups to choose from. The default is all.
        group_top: 1 or 2: how many of its highest scores add up to a group's rank.
        dropped_score: The score with which the other groups' experts still compete. mlx-lm's
            DeepSeek has 0. By default they do not.
        stream: Where to run.

    Returns:
        ``(indices, weights)``, both ``[..., top_k]`` and best first, in uint32 and float32.

    Example:
        >>> indices, weights = route(mx.array([0.0, 2.0, 1.0, 2.0]), 2, normalize=True)
        >>> indices.tolist(), weights.tolist()
        ([1, 3], [0.5, 0.5])
    """
    return _ext.route(
        logits, top_k, score, normalize, eps, scale, expert_scale, logit_bias, bias,
        groups, top_groups, group_top, dropped_score, stream,
    )  # fmt: skip


def experts(
    x: mx.array,
    indices: mx.array,
    weights: mx.array | None,
    gate: _Projection | None,
    up: _Projection,
    down: _Projection,
    *,
    activation: _Literal["silu", "gelu_approx", "relu2", "swiglu_oai"] = "silu",
    limit: float | None = None,
    shared: _Sequence[_Projection | None] | None = None,
    shared_logit: mx.array | None = None,
    residual: mx.array | None = None,
    stream: _Stream = None,
) -> mx.array:
    """The weighted sum of ``down(activation(gate(x)) * up(x))`` over each token's experts.

    It makes two launches, and reads the weights where they lie. It reads an expert once for each
    of its tokens, so it is for decoding and verifying. For a prompt, ``mx.gather_qmm`` is faster.

    A projection is an array, the tuple that ``mx.quantize`` makes of it in any mode, or a linear
    layer of mlx-lm's, which may have a bias. So a dict with ``weight`` and any of ``scales``,
    ``biases`` and ``bias`` is one too. Each may have its own format, which follows from its shapes.
    Its floats have the dtype of ``x``.

    Args:
        x: ``[..., N]``.
        indices: ``[..., S]``. An index that is negative or past the last expert adds nothing.
        weights: ``[..., S]``, in any floating dtype. ``None`` stands for ones.
        gate: ``[E, H, N]``. With ``None``, an expert is ``down(activation(up(x)))``.
        up: ``[E, H, N]``.
        down: ``[E, N, H]``.
        activation: ``"relu2"`` is the square of ReLU. ``"swiglu_oai"`` is gpt-oss's: it has
            ``gate * sigmoid(1.702 * gate) * (up + 1)``, and a ``limit`` of 7.
        limit: Clamps the activation's input from above, and the factor ``up`` on both sides.
        shared: The ``(gate, up, down)`` of an expert for all tokens, without the first axis. It may
            have another hidden size.
        shared_logit: ``[..., 1]``. Its sigmoid is the shared expert's weight.
        residual: ``[..., N]``, added to the result.
        stream: Where to run.

    Returns:
        ``[..., N]``, in the dtype of ``x``. Nothing is rounded to that dtype on the way.

    Example:
        >>> up, down = mx.ones((4, 3, 2)), mx.ones((4, 2, 3))
        >>> x, indices, weights = mx.ones(2), mx.array([3, -1]), mx.array([0.5, 0.5])
        >>> experts(x, indices, weights, None, up, down, activation="relu2").tolist()
        [6.0, 6.0]
    """
    return _ext.experts(
        x, indices, weights, gate, up, down, activation, limit, shared, shared_logit, residual,
        stream,
    )  # fmt: skip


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
