"""The arrays that tell the kernels about one step. All layers share them."""

from array import array
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx

from ...._extension import ext
from .blocks import BLOCK_SIZE
from .sequences import Advance, Batch, Ledger, slots_of


def upload(numbers: list[int]) -> mx.array:
    return ext.upload(array("i", numbers).tobytes())


class Layout(NamedTuple):
    """The model is shown the sequences as mlx-lm's own caches hold them: padded on the left."""

    history: int  # The columns before the new tokens.
    padding: mx.array | None


def layout_of(batch: Batch, limit: int | None) -> Layout:
    """`limit` is the most earlier tokens that a sequence shows."""
    layout: Layout | None = batch.memo.get(key := f"layout {limit}")
    if layout is None:
        shown = batch.history(limit)
        longest = max(shown)
        padding = upload([longest - own for own in shown]) if min(shown) < longest else None
        layout = batch.memo[key] = Layout(longest, padding)
    return layout


class Indices(NamedTuple):
    native: ext.Step
    # Every index array is a view of this one. While anything else refers to it, a kernel may yet
    # read or write the step's blocks.
    packed: mx.array
    copies: tuple[mx.array, mx.array] | None
    epoch: int


def _first_slot(batch: Batch, shift: int) -> int | None:
    """Of the keys that a lone sequence shows, if its blocks follow one another in the pool."""
    numbers = [block.number for block in batch.sequences[0].row.blocks]
    is_run = numbers == list(range(numbers[0], numbers[-1] + 1))
    return numbers[0] * BLOCK_SIZE + shift if is_run else None


def pack(advance: Advance, layout: Layout, ledger: Ledger) -> Indices:
    batch, tokens, counts = advance[:3]
    epoch = ledger.allocator.epoch
    slots: list[int] = []
    for sequence, count in zip(batch.sequences, counts, strict=True):
        slots += slots_of(sequence, count)
        slots += [-1] * (tokens - count)
    rows = [one.row.as_bytes(epoch) for one in batch.sequences]
    lengths = [one.held for one in batch.sequences]
    shifts = [held - count - layout.history for held, count in zip(lengths, counts, strict=True)]
    queries = counts
    if min(counts) < tokens:
        # The padding after each prompt becomes a sequence that has no keys.
        queries = [part for count in counts for part in (count, tokens - count)]
        rows = [part for row in rows for part in (row, b"")]
        lengths, shifts = ([part for x in own for part in (x, 0)] for own in (lengths, shifts))
    cu_seqlens = [] if queries.count(1) == len(queries) else [0, *accumulate(queries)]
    sources, targets = ([pair[side].number for pair in advance.copies] for side in (0, 1))

    parts = slots, lengths, shifts, cu_seqlens, sources, targets
    numbers = array("i")
    for part in parts:
        numbers.fromlist(part)
    width = max(map(len, rows))
    numbers.frombytes(b"".join([row.ljust(width, b"\xff") for row in rows]))
    packed = ext.upload(numbers.tobytes())
    ends = [*accumulate(map(len, parts))]
    native = ext.make_step(
        packed[: ends[0]].reshape(len(counts), tokens),
        packed[ends[5] :].reshape(len(rows), width // numbers.itemsize),
        packed[ends[0] : ends[1]],
        packed[ends[1] : ends[2]],
        packed[ends[2] : ends[3]] if cu_seqlens else None,
        layout.padding,
        layout.history + tokens,
        ledger.window,
        _first_slot(batch, shifts[0]) if counts == [tokens] and tokens > 1 else None,
    )
    copies = (packed[ends[3] : ends[4]], packed[ends[4] : ends[5]]) if sources else None
    return Indices(native, packed, copies, epoch)


class Step:
    """An advance, and the layers that have taken it. None may twice: a slot is written once."""

    __slots__ = ("__weakref__", "advance", "indices", "layers", "layout")

    def __init__(self, advance: Advance, layout: Layout) -> None:
        self.advance = advance
        self.layout = layout
        self.layers: set[int] = set()
        self.indices: Indices | None = None
