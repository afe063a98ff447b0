"""The use of the kernel for the quantized products that share an input."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ...._backends import default_backend
from ...._extension import ext
from .experts import SHORTEST_RACED_ROW, Format, Layer
from .use import DTYPES, Comparison, Race, Use, chained

# A row of more features only takes more turns of the same loop.
_TURN = 8192

_MOST_TOKENS = 8  # As in the rule.

# A race takes turns with weights of so many bytes, to get past the GPU's caches.
_RACE_BYTES, _FEWEST_LAYERS, _MOST_LAYERS = 128 << 20, 2, 16


def in_turn(
    products: Callable[..., Any], x: mx.array, sets: list[list[Layer]], depth: int
) -> Callable[[], Any]:
    """A step in which each layer waits for the one before, as in a model."""

    def layer(earlier: list[mx.array], index: int) -> list[mx.array]:
        return [*earlier, *products(x + earlier[-1][..., :1], sets[index % len(sets)])]

    return chained(layer, [x], depth)


@dataclass(frozen=True)
class Linear(Use):
    kernel = "linear"
    has_many_tokens: bool
    width: int
    projections: tuple[tuple[int, Format], ...]  # Each with its number of rows.

    @classmethod
    def read(cls, *numbers: int) -> Use:
        dtype, many, width, *rest = numbers
        pairs = zip(rest[::2], map(Format.read, rest[1::2]), strict=True)
        return cls(DTYPES[dtype], bool(many), width, tuple((n, one) for n, one in pairs if one))

    def variants(self) -> list[Use]:
        return [replace(self, has_many_tokens=many) for many in (False, True)]

    def has_to_win(self) -> bool:
        """Others' matrix-vector kernels have lost to MLX's on Metal."""
        return default_backend().name not in ("cpu", "cuda")

    def layers(self, seed: int, most_rows: int) -> list[Layer]:
        return [
            format.random(self, 4 * seed + index, min(rows, most_rows), self.width)
            for index, (rows, format) in enumerate(self.projections)
        ]

    def stock(self, x: mx.array, layers: list[Layer]) -> list[mx.array]:
        pairs = zip(self.projections, layers, strict=True)
        return [format.stock(layer, x, None) for (_, format), layer in pairs]

    def comparisons(self) -> Iterator[Comparison]:
        use = replace(self, width=min(self.width, _TURN + self.width % _TURN))
        x, layers = use.normal(99, 1, 1 + self.has_many_tokens, use.width), use.layers(0, 17)
        pairs = zip(self.projections, layers, strict=True)
        exact = [format.exact(layer, x.astype(mx.float32), None) for (_, format), layer in pairs]
        # A projection of one row has no length of its own to measure an error by.
        yield Comparison([mx.concatenate(ext.linear(x, layers), -1)], [mx.concatenate(exact, -1)])

    def race(self) -> Race:
        return replace(self, width=max(self.width, SHORTEST_RACED_ROW))._race()

    def _race(self) -> Race:
        row = self.width * max(format.bits for _, format in self.projections) // 8
        most_rows = _RACE_BYTES // _FEWEST_LAYERS // row // len(self.projections)
        rows = sum(min(own, most_rows) for own, _ in self.projections)
        depth = min(max(_RACE_BYTES // (rows * row), _FEWEST_LAYERS), _MOST_LAYERS)
        x = self.normal(99, 1, _MOST_TOKENS if self.has_many_tokens else 1, self.width)
        sets = [self.layers(seed, most_rows) for seed in range(depth)]
        for arrays in (x, *sets):  # One at a time, to keep the peak low.
            mx.eval(arrays)
        sizes = " + ".join(str(own) for own, _ in self.projections)
        shape = f"{x.shape[1]} x {sizes} rows of {self.width}"
        return Race(shape, depth, *(in_turn(f, x, sets, depth) for f in (ext.linear, self.stock)))
