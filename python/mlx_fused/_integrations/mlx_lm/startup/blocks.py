"""The uses of the kernels that copy out of a pool, and within one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ...._extension import ext
from ...._ops import copy_blocks
from ..paged.blocks import BLOCK_SIZE
from .use import CacheUse, Comparison, Storage

_BLOCKS = 6


@dataclass(frozen=True)
class PoolUse(CacheUse):
    """A use that depends only on a layer's pools."""

    kv_heads: int
    sizes: tuple[int, int]  # Of a head of K, and of V.

    @classmethod
    def read_sizes(cls, dtype: mx.Dtype, storage: Storage, *numbers: int) -> CacheUse:
        kv_heads, k_size, v_size = numbers
        return cls(dtype, storage, kv_heads, (k_size, v_size))

    def rows(self) -> list[mx.array]:
        shape = _BLOCKS, BLOCK_SIZE, self.kv_heads
        return [self.normal(i, *shape, n) for i, n in enumerate(self.sizes)]

    def pools(self) -> list[Any]:
        return [self.storage.store(rows) for rows in self.rows()]


class Gather(PoolUse):
    kernel = "gather"

    def comparisons(self) -> Iterator[Comparison]:
        """The first sequence has 5 recent keys, and the second is padded on the left."""
        table, columns = mx.array([[4, 1, 5], [0, 2, 3]]), 40
        lengths, shifts = mx.array([columns, 19]), mx.array([0, 19 - columns])
        own = ext.has_hadamard_in_values(self.kv_heads, *self.sizes)
        for side, (pool, size) in enumerate(zip(self.pools(), self.sizes, strict=True)):
            rows, recent = self.storage.load(pool), None
            rows = self.storage.transformed(rows) if side == own and size else rows
            first, second = rows[table].flatten(1, 2)
            if self.storage.has_recent:
                exact = self.normal(2, 2, BLOCK_SIZE, self.kv_heads, size)
                indices: Any = [[1], [0]], [8, 0], [3, 0]
                recent = exact, *map(mx.array, indices), side == own
                first[columns - 5 : columns] = exact[1, 3:8]
            padded = mx.pad(second[:19], [(columns - 19, 0), (0, 0), (0, 0)])
            stock = mx.stack([first[:columns], padded]).swapaxes(1, 2)
            ours = ext.gather(pool, size, table, lengths, shifts, columns, recent)
            yield Comparison([ours], [stock])


class CopyBlocks(PoolUse):
    kernel = "copy_blocks"

    def comparisons(self) -> Iterator[Comparison]:
        moves, order = (mx.array([4, 1]), mx.array([0, 5])), mx.array([4, 1, 2, 3, 4, 1])
        copied = copy_blocks(self.pools(), *moves)
        stock = [self.storage.load(pool)[order] for pool in self.pools()]
        yield Comparison([self.storage.load(pool) for pool in copied], stock)
        if self.storage.has_recent:
            stock = [rows[order] for rows in self.rows()]
            yield Comparison(list(copy_blocks(self.rows(), *moves)), stock)
