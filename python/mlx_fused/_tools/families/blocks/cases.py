"""The cases of copy_blocks and the gather. Their oracle is NumPy's own indexing."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from ...._extension import ext
from ...._ops import copy_blocks
from ...verify import oracle
from ...verify.arrays import (
    LAYOUTS,
    Mismatch,
    Shape,
    bits_of,
    check_bits,
    check_close,
    decode,
    encode,
    place,
)
from ...verify.case import Named
from ...verify.pools import FORMATS, Pools, check_buffers


@dataclass(frozen=True)
class CopyCall:
    shapes: Sequence[Shape] = ((6, 4, 2, 32), (6, 4, 2, 24))
    sources: Sequence[int] = (0, 0, 5)
    targets: Sequence[int] = (3, 1, 2)
    view: str = "contiguous"
    index_dtype: mx.Dtype = mx.int32
    triples: bool = False  # Each three shapes are a quantized pool.

    def __call__(self, dtype: mx.Dtype) -> None:
        rng = np.random.default_rng(6)
        placed = []
        for index, shape in enumerate(self.shapes):
            kind = mx.uint32 if self.triples and index % 3 == 0 else dtype
            bits = rng.integers(0, 256**kind.size, shape).astype(f"u{kind.size}")  # NaN too.
            placed.append(place(bits, kind, self.view))
        arrays = [one.array for one in placed]
        pools = [arrays[i : i + 3] for i in range(0, len(arrays), 3)] if self.triples else arrays
        sources, targets = (
            place(encode(values, self.index_dtype), self.index_dtype, self.view).array
            for values in (self.sources, self.targets)
        )
        returned = copy_blocks(pools, sources, targets)
        if any(isinstance(pool, tuple) != self.triples for pool in returned):
            raise Mismatch("a pool came back as something else")
        results = [x for triple in returned for x in triple] if self.triples else returned
        for index, (one, result) in enumerate(zip(placed, results, strict=True)):
            for source, target in zip(self.sources, self.targets, strict=True):
                if 0 <= source < len(one.expected) and 0 <= target < len(one.expected):
                    one.expected[target] = one.expected[source]
            check_bits(f"array {index}", bits_of(result), one.expected)
            one.check(f"array {index}", results)


def _copies() -> Named:
    yield "plain", CopyCall()
    yield "triples", CopyCall(((6, 4, 2, 8), (6, 4, 2, 1), (6, 4, 2, 1)) * 2, triples=True)
    for count in (0, 24, 25, 70):
        yield f"{count} pools", CopyCall([(6, 2, 3 + i) for i in range(count)])
    yield "every rank", CopyCall([(6, *(3,) * rank) for rank in range(5)], view="transposed")
    yield "large blocks", CopyCall([(6, 9001)])
    yield "empty pools", CopyCall([(0, 4), (6, 0, 2), (6, 2)])
    yield "no pair", CopyCall(sources=(), targets=())
    for view in LAYOUTS:
        yield f"inputs {view}", CopyCall(view=view)
    yield "pools of different lengths", CopyCall([(6, 8), (3, 8), (4, 8)])
    outside = (-1, 0, 6, 1, 2**32 + 1, 4), (1, -1, 2, 2**31 + 2, 3, 5)
    yield "indices outside", CopyCall([(6, 8)], *outside, index_dtype=mx.int64)
    yield "unsigned indices", CopyCall([(6, 8)], (2**32 - 1, 2), (0, 1), index_dtype=mx.uint32)


@dataclass(frozen=True)
class GatherCall:
    """The private op that shows a paged cache to stock code."""

    table: Sequence[Sequence[int]] = ((5, 0, 3), (2, -1, -1), (4, 1, -1))
    lengths: Sequence[int] = (11, 1, 6)
    shifts: Sequence[int] = (0, -10, -3)
    columns: int = 11
    size: int = 64
    pools: Pools = field(default_factory=lambda: Pools("NHD", 6, 4))

    def __call__(self, dtype: mx.Dtype) -> None:
        pool = self.pools.make(np.random.default_rng(7), dtype, 3, (self.size, self.size))[0]
        table, lengths, shifts = (
            mx.array(list(x), mx.int32) for x in (self.table, self.lengths, self.shifts)
        )
        dense = ext.gather(pool.argument, self.size, table, lengths, shifts, self.columns, None)

        first, *more = (part.expected for part in pool.parts)
        rows = decode(first, dtype) if not more else first
        if more:
            scales, biases = (decode(bits, dtype) for bits in more)
            rows = oracle.dequantize(first.astype(np.int64), scales, biases, self.size)
        expected = np.zeros((len(self.table), 3, self.columns, self.size))
        for sequence, blocks in enumerate(self.table):
            for column in range(self.columns):
                key = column + self.shifts[sequence]
                index, offset = divmod(key, self.pools.block_size)
                is_held = 0 <= key < self.lengths[sequence] and index < len(blocks)
                if is_held and 0 <= blocks[index] < self.pools.blocks:
                    expected[sequence, :, column] = rows[blocks[index], offset]
        # Scales and biases are whole numbers, so the only rounding is that to the dtype.
        check_close("the result", bits_of(dense), dtype, expected, np.zeros_like(expected))
        check_buffers({}, [pool], [dense])


def _gathers() -> Named:
    yield "plain", GatherCall()
    yield "a window", GatherCall(shifts=(5, -5, 2), columns=6)
    yield "no column", GatherCall(columns=0)
    for size in (2, 46, 576):
        yield f"head size {size}", GatherCall(size=size)
    for format in FORMATS:
        yield f"format {format}", GatherCall(size=128, pools=Pools("NHD", 6, 4, k_format=format))
    for view in LAYOUTS:
        yield f"pool {view}", GatherCall(pools=Pools("NHD", 6, 4, view))
    yield (
        "several threadgroups",
        GatherCall([(2, 0, 1)], [139], [0], 139, pools=Pools("NHD", 3, 48)),
    )
    yield "blocks outside", GatherCall(((5, 6, -1), (2**31 - 1, 0, 0), (-(2**31), 1, 1)))
    yield "lengths outside", GatherCall(lengths=(2**31 - 1, -4, 0), shifts=(7, 0, 2**31 - 1))


CASES = {"copy_blocks": (_copies,), "gather": (_gathers,)}
