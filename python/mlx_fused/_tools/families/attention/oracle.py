"""Attention in NumPy and float64, one sequence at a time."""

import numpy as np
from numpy.typing import NDArray

from ...verify.oracle import Floats

Mask = NDArray[np.bool_]


def visible(queries: int, length: int, start: int, causal: bool, window: int | None) -> Mask:
    """Which of its keys each query of a sequence sees."""
    key = np.arange(max(length, 0))
    distance = length - queries + np.arange(queries)[:, None] - key
    mask: Mask = np.broadcast_to(key >= start, distance.shape)
    if causal:
        mask = mask & (distance >= 0)
    return mask if window is None else mask & (distance < window)


def attend(
    q: Floats,
    k: Floats,
    v: Floats,
    mask: Mask,
    scale: float,
    softcap: float | None = None,
    sinks: Floats | None = None,
) -> tuple[Floats, Floats]:
    """The output and the lse. The arrays are [tokens, heads, head size]."""
    (queries, heads, size), kv_heads = q.shape, k.shape[1]
    grouped = q.reshape(queries, kv_heads, heads // kv_heads, size).transpose(1, 2, 0, 3)
    scores = grouped @ k.transpose(1, 2, 0)[:, None] * scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    sink = np.full(heads, -np.inf) if sinks is None else sinks
    sink = np.broadcast_to(sink.reshape(kv_heads, -1, 1, 1), (*scores.shape[:-1], 1))
    scores = np.concatenate([np.where(mask, scores, -np.inf), sink], axis=-1)
    lse = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    weights = np.exp(scores[..., :-1] - np.where(np.isinf(lse), 0, lse))
    out = weights @ v.transpose(1, 0, 2)[:, None]
    return (
        out.transpose(2, 0, 1, 3).reshape(queries, heads, v.shape[-1]),
        lse[..., 0].transpose(2, 0, 1).reshape(queries, heads),
    )
