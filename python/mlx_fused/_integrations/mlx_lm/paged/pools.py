"""The arrays of the layers that share their blocks, and how large they are."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from ...._extension import ext
from ...._ops import copy_blocks
from .blocks import BLOCK_SIZE, Allocator
from .sequences import Advance

# A pool gets an eighth more blocks than it needs, and at least this many more.
_SPARE_BLOCKS = 16

# Pools are resized an eighth at a time, so that old and new ones are never all there at once.
_SHARES = 8

# A step with this many tokens in a row is a prompt. It needs more memory for a while in any case.
_PROMPT = 256

# Pools that are a fifth empty shrink after this many steps. At three quarters they do at once.
_PATIENCE = 64

Pair = tuple[Any, Any]  # K and V, each an array or a quantized triple.


class Format(NamedTuple):
    bits: int
    group_size: int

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


def _roomy(blocks: int) -> int:
    return blocks + max(blocks // 8, _SPARE_BLOCKS)


def _resized(kept: int, capacity: int, x: mx.array) -> mx.array:
    # A free block may hold anything, and zeros would need a buffer of their own.
    spare = mx.broadcast_to(x[:1], (capacity - kept, *x.shape[1:]))
    return mx.concatenate([x[:kept], spare])


class Pools:
    """A layer's pools are made by its first write. With `is_lazy`, nothing is ever evaluated."""

    def __init__(self, format: Format | None, is_lazy: bool) -> None:
        self.format = format
        self.capacity = 0
        self.layers: dict[int, Pair] = {}
        self.sizes: dict[int, tuple[int, int]] = {}  # The head sizes of K and V.
        self._is_lazy = is_lazy
        self._saved: dict[int, Pair] = {}
        self._idle_steps = 0

    def save(self) -> None:
        self._saved = dict(self.layers)

    def roll_back(self) -> None:
        """Drops the writes since the pools were saved or resized."""
        self.layers = dict(self._saved)

    def undo_growth(self) -> None:
        """Copies that a prompt took into its graph may be on a stream that only its thread has."""
        self.layers = tree_map(ext.before_growth, self.layers)
        self.save()
        self.capacity = min([self.capacity, *map(len, self._arrays())])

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

    def fit(self, advance: Advance, allocator: Allocator) -> None:
        """Makes room for the blocks that an advance has taken, or gives back unused ones."""
        needed = 1 + max([block.number for block in advance.taken], default=0)
        used = allocator.used
        is_idle = self.capacity > max(_roomy(used) + _SPARE_BLOCKS, used + used // 4)
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        if needed > self.capacity:
            self._grow(_roomy(needed), advance.tokens)
        elif self._idle_steps > _PATIENCE or self.capacity > 4 * _roomy(used):
            self._shrink(used, allocator)

    def _arrays(self) -> list[mx.array]:
        leaves: Any = tree_flatten(list(self.layers.values()))
        return [x for _, x in leaves]

    def _grow(self, capacity: int, tokens: int) -> None:
        """If memory is plentiful, the pools are copied as part of a prompt's own graph."""
        held = sum(x.nbytes for x in self._arrays())
        wanted = mx.get_active_memory() + held * capacity // max(self.capacity, 1)
        limit = getattr(mx, "get_memory_limit", lambda: 0)()  # Older releases do not tell it.
        if tokens >= _PROMPT and wanted <= limit // 2:
            mx.clear_cache()  # The pools before these.
            self.layers = tree_map(partial(_resized, self.capacity, capacity), self.layers)
            self.capacity = capacity
        else:
            self._resize(self.capacity, capacity)

    def _shrink(self, used: int, allocator: Allocator) -> None:
        moves = allocator.plan_moves(used)
        if moves:
            sources, targets = (mx.array([pair[side].number for pair in moves]) for side in (0, 1))
            self._replace(lambda pools: tuple(copy_blocks(pools, sources, targets)))
            allocator.swap(moves)
        self._resize(used, _roomy(used))

    def _resize(self, kept: int, capacity: int) -> None:
        """Every pool gets a new buffer, so whatever still reads the old one is not disturbed."""
        self.capacity = kept  # What all pools have, should this fail half way.
        self._replace(partial(tree_map, partial(_resized, kept, capacity)))
        self.capacity, self._idle_steps = capacity, 0

    def _replace(self, change: Callable[[Pair], Pair]) -> None:
        layers = list(self.layers)
        for share in range(min(_SHARES, len(layers))):
            changed = {layer: change(self.layers[layer]) for layer in layers[share::_SHARES]}
            if not self._is_lazy:
                mx.eval(changed)
            self.layers.update(changed)
            self.save()
            if not self._is_lazy:
                # MLX would keep the old buffers for arrays of their size, which never come.
                mx.synchronize()
                mx.clear_cache()
