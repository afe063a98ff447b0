"""The use of the kernel that adds the residual and normalises."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ...._ops import add_rms_norm
from .use import DTYPES, Comparison, Race, Use, chained

_EPS = 1e-6
_LAYERS = 32


@dataclass(frozen=True)
class AddRmsNorm(Use):
    kernel = "add_rms_norm"
    width: int

    @classmethod
    def read(cls, *numbers: int) -> Use:
        dtype, width = numbers
        return cls(DTYPES[dtype], width)

    def _inputs(self, tokens: int) -> list[mx.array]:
        x, residual = (self.normal(seed, 1, tokens, self.width) for seed in (0, 1))
        return [x, residual, 1 + self.normal(2, self.width) / 4]

    def comparisons(self) -> Iterator[Comparison]:
        x, residual, weight = self._inputs(3)
        total = x.astype(mx.float32) + residual
        normed = total * mx.rsqrt(total.square().mean(-1, True) + _EPS) * weight
        yield Comparison(list(add_rms_norm(x, residual, weight, _EPS)), [total, normed])

    def race(self) -> Race:
        *first, weight = self._inputs(1)
        mx.eval(first, weight)

        def ours(pair: Any, _: int) -> Any:
            return add_rms_norm(pair[1], pair[0], weight, _EPS)

        def stock(pair: Any, _: int) -> Any:
            total = pair[0] + pair[1]
            return total, mx.fast.rms_norm(total, weight, _EPS)

        steps = (chained(layer, first, _LAYERS) for layer in (ours, stock))
        return Race(f"a width of {self.width}", _LAYERS, *steps)
