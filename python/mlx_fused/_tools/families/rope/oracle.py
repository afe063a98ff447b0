"""What a rotation should give, in NumPy and float64."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...verify.oracle import Floats, Ints


@dataclass(frozen=True)
class RotarySpec:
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


def rotate(x: Floats, positions: Ints, rotation: RotarySpec) -> tuple[Floats, Floats]:
    """Rotates [T, H, D]. Also returns the length of each feature's pair, or its own magnitude."""
    first, second = rotation.pairs()
    turn = rotation.mscale * np.exp(1j * rotation.angles(positions))[:, None, :]
    pairs = (x[..., first] + 1j * x[..., second]) * turn
    rotated, lengths = x.copy(), np.abs(x)
    rotated[..., first], rotated[..., second] = pairs.real, pairs.imag
    lengths[..., first] = lengths[..., second] = np.abs(pairs)
    return rotated, lengths
