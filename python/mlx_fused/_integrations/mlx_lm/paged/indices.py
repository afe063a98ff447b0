"""The arrays that tell the kernels about one step. All layers share them."""

from array import array
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import mlx.core as mx

from ...._extension import ext
from ...._ops import copy_blocks
from .blocks import BLOCK_SIZE
from .pools import Pair
from .sequences import Advance, Batch, Ledger, slots_of

# Up to this many new tokens, attention reads the pools whatever the order of the blocks.
_FEW_TOKENS = 16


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
    """Every index array is a view of `for_writes` or of `for_reads`.

    While anything else refers to one of these two, a kernel may yet write or read the blocks.
    """

    native: ext.Indices
    for_writes: mx.array
    for_reads: mx.array
    copies: tuple[mx.array, mx.array] | None
    epoch: int

    def unshared(self, pools: Pair) -> Pair:
        """A layer's pools, once the step has its own copies of the shared blocks that it writes."""
        if not self.copies:
            return pools
        keys, values = copy_blocks(pools, *self.copies)
        return keys, values


def _joined(*parts: list[int], tail: bytes) -> tuple[mx.array, list[mx.array]]:
    """One array, since each upload takes time, and the views of the parts and the tail."""
    numbers = array("i", chain(*parts))
    numbers.frombytes(tail)
    whole, ends = ext.upload(numbers.tobytes()), [*accumulate(map(len, parts)), len(numbers)]
    return whole, [whole[a:b] for a, b in pairwise([0, *ends])]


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

    width = max(map(len, rows))
    table = b"".join([row.ljust(width, b"\xff") for row in rows])
    # The spare numbers keep a lone slot out of the host's memory, where CUDA has tiny arrays.
    for_writes, (slot_list, *copies, _) = _joined(slots, sources, targets, tail=bytes(8))
    for_reads, views = _joined(lengths, shifts, cu_seqlens, tail=table)
    is_long = len(counts) == 1 and counts[0] == tokens > _FEW_TOKENS
    native = ext.make_indices(
        slot_list.reshape(len(counts), tokens),
        views[3].reshape(len(rows), width // 4),
        views[0],
        views[1],
        views[2] if cu_seqlens else None,
        layout.padding,
        layout.history + tokens,
        ledger.window,
        _first_slot(batch, shifts[0]) if is_long else None,
    )
    return Indices(
        native, for_writes, for_reads, (copies[0], copies[1]) if sources else None, epoch
    )


class Append:
    """An advance, and the layers that have taken it. None may twice: a slot is written once."""

    __slots__ = ("__weakref__", "advance", "layers", "layout", "shape")

    def __init__(self, advance: Advance, layout: Layout) -> None:
        self.advance = advance
        self.layout = layout
        self.shape = len(advance.counts), advance.tokens
        self.layers: set[int] = set()
