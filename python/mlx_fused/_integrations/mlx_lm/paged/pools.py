"""The arrays of the layers that share their blocks, and how they are resized."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from ...._ops import copy_blocks
from .blocks import BLOCK_SIZE, Allocator

# A pool gets an eighth more blocks than it needs, and at least this many more.
_SPARE_BLOCKS = 16

# Recent tokens do not grow in number. This has room for one sequence's, before and after a prompt.
_FEWEST_RECENT_BLOCKS = 12

# Pools are resized an eighth at a time, so that old and new ones are never all there at once.
_SHARES = 8

# Pools that are a fifth empty shrink after this many steps. At three quarters they do at once.
_PATIENCE = 64

Pair = tuple[Any, Any]  # K and V, each an array or a quantized triple.


class Format(NamedTuple):
    bits: int
    group_size: int

    @property
    def has_recent(self) -> bool:
        """Whether its pools have a Hadamard transform, and unquantized ones for recent tokens."""
        return self.bits == 4

    @classmethod
    def at_least(cls, bits: int, group_size: int) -> "Format":
        """Pools have 4 or 8 bits, so mlx-lm's other widths get the next of those."""
        if bits not in (2, 3, 4, 5, 6, 8) or group_size not in (32, 64, 128):
            raise ValueError(
                f"[accelerate] kv_bits must be 2, 3, 4, 5, 6 or 8, and kv_group_size 32, 64 or "
                f"128, but got {bits!r} and {group_size!r}."
            )
        return cls(4 if bits <= 4 else 8, group_size)

    def check_head_sizes(self, *sizes: int) -> None:
        for size in sizes:
            if size % self.group_size:
                raise ValueError(
                    f"[accelerate] kv_group_size must divide the head size ({size}), "
                    f"but got {self.group_size}."
                )

    def dequantize(self, triple: Any) -> mx.array:
        words, scales, biases = triple
        return mx.dequantize(words, scales, biases, self.group_size, self.bits)


class Shape(NamedTuple):
    """Of one token in one layer."""

    heads: int
    key_size: int
    value_size: int


class Cost(NamedTuple):
    """The bytes of one block."""

    total: int = 0  # In all layers.
    largest: int = 0  # In the one pool that has most. Resizing holds that pool twice.

    @classmethod
    def of(cls, shapes: Iterable[Shape], format: Format | None, dtype: mx.Dtype) -> "Cost":
        def pool(heads: int, size: int) -> int:
            row = size * dtype.size
            if format:
                row = size * format.bits // 8 + 2 * row // format.group_size
            return BLOCK_SIZE * heads * row

        pools = [pool(heads, size) for heads, *sizes in shapes for size in sizes]
        return cls(sum(pools), max(pools, default=0))


def _resized(kept: int, capacity: int, x: mx.array) -> mx.array:
    # A free block may hold anything, and zeros would need a buffer of their own.
    spare = mx.broadcast_to(x[:1], (capacity - kept, *x.shape[1:]))
    return mx.concatenate([x[:kept], spare])


class Pools:
    """A layer's pools are made by its first write. With `is_lazy`, nothing is ever evaluated."""

    def __init__(self, format: Format | None, is_lazy: bool, is_recent: bool = False) -> None:
        self.format, self._is_recent = format, is_recent
        self.capacity = 0
        self.layers: dict[int, Pair] = {}
        self.sizes: dict[int, tuple[int, int]] = {}  # The head sizes of K and V.
        self.cost = Cost()
        self._is_lazy = is_lazy
        self._saved: dict[int, Pair] = {}
        self._idle_steps = 0

    def roomy(self, blocks: int) -> int:
        if self._is_recent:
            return max(blocks + blocks // 8, _FEWEST_RECENT_BLOCKS)
        return blocks + max(blocks // 8, _SPARE_BLOCKS)

    def save(self) -> None:
        self._saved = dict(self.layers)

    def roll_back(self) -> None:
        """Drops the writes since the pools were saved or resized."""
        self.layers = dict(self._saved)

    def make(self, layer: int, keys: mx.array, values: mx.array) -> Pair:
        def pool(like: mx.array) -> Any:
            _, heads, _, size = like.shape
            shape = self.capacity, BLOCK_SIZE, heads
            if not self.format:
                return mx.zeros((*shape, size), like.dtype)
            bits, group_size = self.format
            scales, biases = (mx.zeros((*shape, size // group_size), like.dtype) for _ in range(2))
            return mx.zeros((*shape, size * bits // 32), mx.uint32), scales, biases

        self.sizes[layer] = keys.shape[3], values.shape[3]
        return pool(keys), pool(values)

    @property
    def nbytes(self) -> int:
        leaves: Any = tree_flatten(list(self.layers.values()))
        return sum(x.nbytes for _, x in leaves)

    def is_wasteful(self, needed: int) -> bool:
        """Whether it is time to shrink. Each call counts as a step."""
        is_idle = self.capacity > max(self.roomy(needed) + _SPARE_BLOCKS, needed + needed // 4)
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        return self._idle_steps > _PATIENCE or self.capacity > 4 * self.roomy(needed)

    def resize(self, capacity: int, allocator: Allocator, spare: int, hurry: bool = False) -> None:
        """Every pool gets a new buffer, so whatever still reads the old one is not disturbed.

        The pools that are there twice take at most `spare` bytes, or are just one. In a hurry, as
        many as that allows are copied together.
        """
        kept, smaller = self.capacity, min(self.capacity, capacity)
        pools = 2 * len(self.layers)
        together = min(spare // max(smaller * self.cost.largest, 1), pools)
        together = max(together if hurry else min(together, -(-pools // _SHARES)), 1)
        if capacity < kept:
            kept = allocator.used
            if moves := allocator.plan_moves(kept):
                pairs = [mx.array([pair[side].number for pair in moves]) for side in (0, 1)]
                self._replace(lambda pool: copy_blocks([pool], *pairs)[0], pools)
                allocator.swap(moves)
        self.capacity = kept  # What all pools have, should this fail half way.
        self._replace(partial(tree_map, partial(_resized, kept, capacity)), together)
        self.capacity, self._idle_steps = capacity, 0

    def _replace(self, change: Callable[[Any], Any], together: int) -> None:
        places = [(layer, side) for layer in self.layers for side in (0, 1)]
        for begin in range(0, len(places), together):
            share = places[begin : begin + together]
            changed = [change(self.layers[layer][side]) for layer, side in share]
            if not self._is_lazy:
                mx.eval(changed)
            for (layer, side), pool in zip(share, changed, strict=True):
                keys, values = self.layers[layer]
                self.layers[layer] = (keys, pool) if side else (pool, values)
                del keys, values
            self.save()
            if not self._is_lazy:
                # MLX would keep the old buffers for arrays of their size, which never come.
                mx.synchronize()
                mx.clear_cache()
