"""What each op should compute, in NumPy and float64. It shares no code with the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Rotation:
    """The arguments of a Rotary. With `table`, it reads float32 tables of that many positions."""

    dims: int
    base: float | None = 10000.0
    freqs: Sequence[float] | None = None
    traditional: bool = False
    scale: float = 1.0
    mscale: float = 1.0
    start: int = 0
    axes: Sequence[int] | None = None
    table: int | None = None

    def divisors(self) -> Floats:
        if self.freqs is not None:
            return np.array(self.freqs, np.float64)
        return np.float64(self.base) ** (np.arange(0, self.dims, 2) / max(self.dims, 1))

    def angles(self, positions: Ints) -> Floats:
        """[T, pairs], from positions [T] or [axes, T]."""
        per_pair = positions[:, None] if self.axes is None else positions[list(self.axes)].T
        angles = per_pair.astype(np.float64) * self.scale / self.divisors()
        if self.table is not None:
            angles[(positions < 0) | (positions >= self.table)] = np.nan
        return angles

    def pairs(self) -> tuple[Ints, Ints]:
        """The first and the second feature of each pair."""
        index = np.arange(self.dims // 2)
        if self.traditional:
            return self.start + 2 * index, self.start + 2 * index + 1
        return self.start + index, self.start + index + self.dims // 2


def rotate(x: Floats, positions: Ints, rotation: Rotation) -> tuple[Floats, Floats]:
    """Rotates [T, H, D]. Also returns the length of each feature's pair, or its own magnitude."""
    first, second = rotation.pairs()
    turn = rotation.mscale * np.exp(1j * rotation.angles(positions))[:, None, :]
    pairs = (x[..., first] + 1j * x[..., second]) * turn
    rotated, lengths = x.copy(), np.abs(x)
    rotated[..., first], rotated[..., second] = pairs.real, pairs.imag
    lengths[..., first] = lengths[..., second] = np.abs(pairs)
    return rotated, lengths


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


def silu_mul(gate: Floats, up: Floats) -> Floats:
    product: Floats = gate * np.exp(-np.logaddexp(0, -gate)) * up
    return product


def weighted_sum(experts: Floats, weights: Floats, residual: Floats) -> tuple[Floats, Floats]:
    """The sum, and the sum of its terms' magnitudes."""
    terms = experts * weights[..., None]
    return residual + terms.sum(-2), np.abs(residual) + np.abs(terms).sum(-2)
