"""What the check and the tuning need to know about a kernel, and the data that they run it on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import mlx.core as mx

from ...._backends import Variant
from ..paged.pools import Format

# By the numbers that the extension gives them. The first stands for an array that is absent.
DTYPES: tuple[Any, ...] = None, mx.float32, mx.float16, mx.bfloat16


class Storage(NamedTuple):
    """How a cache keeps its keys and values."""

    paged: bool = False
    format: Format | None = None

    def __str__(self) -> str:
        return "paged" if self.paged else f"{self.format.bits}-bit" if self.format else "dense"

    @property
    def has_recent(self) -> bool:
        return bool(self.paged and self.format and self.format.has_recent)

    def transformed(self, rows: mx.array) -> mx.array:
        """With recent pools, the Hadamard transform of each group, which is its own inverse."""
        if not (self.has_recent and self.format):
            return rows
        matrix, size = mx.ones((1, 1)), self.format.group_size
        while len(matrix) < size:
            matrix = mx.kron(mx.array([[1, 1], [1, -1]]), matrix)
        return mx.reshape(rows.reshape(-1, size) @ matrix * size**-0.5, rows.shape)

    def store(self, rows: mx.array) -> Any:
        if not self.format or not rows.size:
            return rows
        return tuple(mx.quantize(rows, self.format.group_size, self.format.bits))

    def load(self, stored: Any) -> mx.array:
        """What it stands for, in float32 and without rounding."""
        if not self.format or isinstance(stored, mx.array):
            return mx.array(stored).astype(mx.float32)
        words, *rest = stored
        return self.format.dequantize([words, *(x.astype(mx.float32) for x in rest)])


def dense_storages(*head_sizes: int) -> Iterator[Storage]:
    """Even a paged layer may be given one of mlx-lm's caches, quantized or not."""
    yield Storage()
    if group := next((n for n in (64, 32) if not any(size % n for size in head_sizes)), None):
        yield from (Storage(False, Format(bits, group)) for bits in (8, 4))


class Comparison(NamedTuple):
    """A call's results, and the same from MLX's elementary ops in float32. Both are pending."""

    ours: list[mx.array]
    stock: list[mx.array]
    plan: Variant = Variant()  # The choices to force, where the call is too small to cause them.
    rounding: float = 0  # The error that a quantized result may have beyond that of its dtype.


class Race(NamedTuple):
    """Two functions that each build the graph of some layers of a decoding step."""

    shape: str
    layers: int
    ours: Callable[[], Any]
    stock: Callable[[], Any]  # What runs if ours is left out.


@dataclass(frozen=True)
class Use(ABC):
    """A kernel at a layer's own sizes. Layers that are alike have equal uses, which run once."""

    kernel: ClassVar[str]
    dtype: mx.Dtype

    @classmethod
    @abstractmethod
    def read(cls, *numbers: int) -> "Use":
        """`numbers` are what its rule tells the gate."""

    @property
    def cache(self) -> str:
        """The kind of cache that it works on, if any."""
        return ""

    def as_timed(self) -> "Use":
        """Uses that give the same here share one time."""
        return self

    def variants(self) -> Sequence["Use"]:
        """Itself, and what it becomes in the other steps and on the other caches of its layer."""
        return [self]

    @abstractmethod
    def comparisons(self) -> Iterator[Comparison]:
        """Calls that together launch every variant of the kernel that such a layer can reach."""

    def race(self) -> Race | None:
        """None if nothing can run in its place."""
        return None

    def has_to_win(self) -> bool:
        """Whether it is left to stock unless a race shows that ours is clearly faster."""
        return False

    def loses_on_cuda(self) -> bool:
        """Whether stock is known to be faster there, so that noise in a race cannot choose ours."""
        return False

    def normal(self, seed: int, *shape: int) -> mx.array:
        """It leaves the global random state alone."""
        return mx.random.normal(shape, key=mx.random.key(seed)).astype(self.dtype)


@dataclass(frozen=True)
class CacheUse(Use):
    """A use that reads or writes keys and values."""

    storage: Storage

    @classmethod
    def read(cls, *numbers: int) -> Use:
        paged, bits, group_size, dtype, *sizes = numbers
        storage = Storage(bool(paged), Format(bits, group_size) if bits else None)
        return cls.read_sizes(DTYPES[dtype], storage, *sizes)

    @classmethod
    @abstractmethod
    def read_sizes(cls, dtype: mx.Dtype, storage: Storage, *numbers: int) -> "CacheUse":
        """`numbers` are the rest."""

    @property
    def cache(self) -> str:
        return str(self.storage)

    def as_timed(self) -> Use:
        """A time holds for any size of group."""
        paged, format = self.storage
        return replace(self, storage=Storage(paged, format and format._replace(group_size=0)))

    def heads(self, seed: int, batch: int, heads: int, tokens: int, size: int) -> mx.array:
        """[batch, heads, tokens, size], laid out as a projection gives it."""
        return self.normal(seed, batch, tokens, heads, size).swapaxes(1, 2)


def chained(layer: Callable[[Any, int], Any], first: Any, layers: int) -> Callable[[], Any]:
    """A step for a Race, in which each layer gets its number and the result of the one before."""
    return lambda: reduce(layer, range(layers), first)


def error_of(ours: mx.array, stock: mx.array) -> float:
    """That of the worst head, relative to its length. It is NaN if any element is."""
    squares = (ours.astype(mx.float32) - stock).square().sum(-1)
    return float(mx.sqrt(squares / mx.maximum(stock.square().sum(-1), 1e-30)).max())
