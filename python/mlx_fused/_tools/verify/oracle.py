"""What the families' oracles share, in NumPy and float64. No oracle shares code with a kernel."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


def rms_norm(x: Floats, weight: Floats, eps: float) -> Floats:
    normed: Floats = (
        x / np.sqrt((x * x).sum(-1, keepdims=True) / max(x.shape[-1], 1) + eps) * weight
    )
    return normed


def locate(
    seqlens: Sequence[int],
    cu_seqlens: Sequence[int],
    tokens: int,
    block_size: int,
    block_table: Sequence[Sequence[int]] | None,
) -> tuple[Ints, Ints]:
    """Positions and slots, by walking each sequence in turn."""
    positions, slots = np.zeros(tokens, np.int64), np.full(tokens, -1, np.int64)
    for sequence, held in enumerate(seqlens):
        blocks = [sequence] if block_table is None else block_table[sequence]
        rows = range(cu_seqlens[sequence], min(cu_seqlens[sequence + 1], tokens))
        for position, token in enumerate(rows, held):
            positions[token] = position
            column, offset = divmod(position, block_size)
            if 0 <= column < len(blocks) and 0 <= blocks[column] * block_size + offset < 2**31:
                slots[token] = blocks[column] * block_size + offset
    return positions, slots


def dequantize(words: Ints, scales: Floats, biases: Floats, size: int) -> Floats:
    """Rows of `size` features, from the triple of mx.quantize."""
    bits = 32 * words.shape[-1] // size
    codes = words[..., None] >> np.arange(0, 32, bits) & (1 << bits) - 1
    groups = codes.reshape(*scales.shape, size // scales.shape[-1])
    rows: Floats = groups * scales[..., None] + biases[..., None]
    return rows.reshape(*words.shape[:-1], size)


def sigmoid(x: Floats) -> Floats:
    y: Floats = np.exp(-np.logaddexp(0, -x))
    return y
