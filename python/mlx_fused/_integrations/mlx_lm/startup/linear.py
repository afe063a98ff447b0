"""The use of the kernel for the quantized products that share an input."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from ...._backends import default_backend
from ...._extension import ext
from .experts import SHORTEST_RACED_ROW, Format, Layer, Product
from .norm import AddRmsNorm
from .use import DTYPES, Comparison, Race, Use, chained

# A row of more features only takes more turns of the same loop.
_TURN = 8192

_MOST_TOKENS = 8  # As in the rule.
_MOST_ROWS_FOR_MANY_TOKENS = 16_384  # On CUDA.
_EPS = 1e-6

# A race takes turns with weights of so many bytes, to get past the GPU's caches.
_RACE_BYTES, _FEWEST_LAYERS, _MOST_LAYERS = 128 << 20, 2, 16


class Operands(NamedTuple):
    layers: list[Layer]
    residual: mx.array | None
    norm_weight: mx.array | None


def in_turn(
    products: Callable[..., Any], x: mx.array, sets: list[Operands], depth: int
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
    has_norm: bool = False
    keeps_normed: bool = False
    has_residual: bool = False

    @classmethod
    def read(cls, *numbers: int) -> Use:
        dtype, many, width, has_norm, keeps_normed, has_residual, *rest = numbers
        pairs = zip(rest[::2], map(Format.read, rest[1::2]), strict=True)
        projections = tuple((n, one) for n, one in pairs if one)
        extras = map(bool, (has_norm, keeps_normed, has_residual))
        return cls(DTYPES[dtype], bool(many), width, projections, *extras)

    def variants(self) -> list[Use]:
        """Where the product is left to stock, the next rule gets its sum."""
        own: list[Use] = [replace(self, has_many_tokens=many) for many in (False, True)]
        return own + [AddRmsNorm(self.dtype, self.projections[0][0])] * self.has_residual

    def has_to_win(self) -> bool:
        """Others' matrix-vector kernels have lost to MLX's on Metal."""
        return default_backend().name not in ("cpu", "cuda")

    def loses_on_cuda(self) -> bool:
        """Ours takes each token in turn. With enough rows, stock's keeps the tensor cores busy."""
        rows = sum(own for own, _ in self.projections)
        return self.has_many_tokens and rows > _MOST_ROWS_FOR_MANY_TOKENS

    def operands(self, seed: int, most_rows: int, tokens: int) -> Operands:
        layers = [
            format.random(self, 4 * seed + index, min(rows, most_rows), self.width)
            for index, (rows, format) in enumerate(self.projections)
        ]
        return Operands(
            layers,
            self.normal(97, 1, tokens, len(layers[0]["weight"])) if self.has_residual else None,
            1 + self.normal(98, self.width) / 4 if self.has_norm else None,
        )

    def ours(self, x: mx.array, operands: Operands) -> list[mx.array]:
        return ext.linear(x, *operands, _EPS, self.keeps_normed)

    def stock(self, product: Product, x: mx.array, operands: Operands) -> list[mx.array]:
        if operands.norm_weight is not None:
            x = mx.fast.rms_norm(x, operands.norm_weight, _EPS)
        pairs = zip(self.projections, operands.layers, strict=True)
        results = [product(format, layer, x, None) for (_, format), layer in pairs]
        if operands.residual is not None:
            results[0] += operands.residual
        return results + [x] * self.keeps_normed

    def comparisons(self) -> Iterator[Comparison]:
        # With many rows a thread takes two turns over a short row too. Few rows need a long one.
        long = _TURN + (self.width - 1) % _TURN + 1
        for width in sorted({min(self.width, long), long}):
            yield replace(self, width=width)._comparison()

    def _comparison(self) -> Comparison:
        tokens = 1 + self.has_many_tokens
        x, operands = self.normal(99, 1, tokens, self.width), self.operands(0, 17, tokens)
        count = len(self.projections)
        # A projection of one row has no length of its own to measure an error by.
        ours, exact = (
            [mx.concatenate(results[:count], -1), *results[count:]]
            for results in (
                self.ours(x, operands),
                self.stock(Format.exact, x.astype(mx.float32), operands),
            )
        )
        return Comparison(ours, exact)

    def race(self) -> Race:
        return replace(self, width=max(self.width, SHORTEST_RACED_ROW))._race()

    def _race(self) -> Race:
        row = self.width * max(format.bits for _, format in self.projections) // 8
        most_rows = _RACE_BYTES // _FEWEST_LAYERS // row // len(self.projections)
        rows = sum(min(own, most_rows) for own, _ in self.projections)
        depth = min(max(_RACE_BYTES // (rows * row), _FEWEST_LAYERS), _MOST_LAYERS)
        x = self.normal(99, 1, _MOST_TOKENS if self.has_many_tokens else 1, self.width)
        sets = [self.operands(seed, most_rows, x.shape[1]) for seed in range(depth)]
        for arrays in (x, *sets):  # One at a time, to keep the peak low.
            mx.eval(arrays)
        sizes = " + ".join(str(own) for own, _ in self.projections)
        shape = f"{x.shape[1]} x {sizes} rows of {self.width}"
        # Beside stock's products, one launch does a sum and the next norm. So that ours is not
        # credited with that launch twice, stock pays only for the norm.
        plain = [one._replace(residual=None) for one in sets] if self.has_to_win() else sets
        stock = in_turn(partial(self.stock, Format.stock), x, plain, depth)
        return Race(shape, depth, in_turn(self.ours, x, sets, depth), stock)
