"""The arrays that tell the kernels about one step. All layers share them."""

from array import array
from collections.abc import Iterable
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import mlx.core as mx

from ...._extension import ext
from ...._ops import copy_blocks
from .blocks import BLOCK_SIZE
from .sequences import RECENT, Advance, Batch, Copies, Ledger, Sequence, slots_of

# Up to this many new tokens, attention reads the pools whatever the order of the blocks.
FEW_TOKENS = 16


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
    copies: list[list[mx.array]]  # Any sources and targets, and the same for the recent pools.
    epoch: int
    before: ext.Indices | None = None  # Those of `Append.before`.

    def unshared(self, pools: tuple[Any, ...]) -> tuple[Any, ...]:
        """A layer's pools, once the step has its own copies of the shared blocks that it writes."""
        if not any(self.copies):
            return pools
        pairs = zip((pools[:2], pools[2:]), self.copies, strict=True)
        return tuple(chain(*(copy_blocks(own, *moves) if moves else own for own, moves in pairs)))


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


def _slots(sequences: Iterable[Sequence], counts: list[int], tokens: int) -> list[int]:
    """A token that its sequence does not hold has none, and nor has the padding."""
    slots: list[int] = []
    for sequence, count in zip(sequences, counts, strict=True):
        held = min(count, sequence.held)
        slots += [-1] * (count - held)
        slots += slots_of(sequence, held)
        slots += [-1] * (tokens - count)
    return slots


def _table(rows: list[bytes]) -> bytes:
    width = max(4, *map(len, rows))
    return b"".join([row.ljust(width, b"\xff") for row in rows])


def _numbers(copies: Copies) -> list[list[int]]:
    return [[pair[side].number for pair in copies] for side in (0, 1)]


def _with_padding(advance: Advance, own: list[Any], nothing: Any = 0) -> list[Any]:
    """The padding after each prompt becomes a sequence that has no keys."""
    is_padded = min(advance.counts) < advance.tokens
    return [part for x in own for part in (x, nothing)] if is_padded else own


def _recent_parts(advance: Advance, shifts: list[int], ledger: Ledger) -> tuple[list[Any], ...]:
    """What the recent pools add to the arrays for writes and for reads."""
    if not ledger.recent:
        return [], []
    recents, starts, ends = [], [], []
    for one, count, shift in zip(advance.batch.sequences, advance.counts, shifts, strict=True):
        own = one.recent or Sequence(start=one.length, length=one.length)
        first = max(own.start, own.first, one.length - count - RECENT, one.start + max(shift, 0))
        recents.append(own)
        starts.append(first - own.start)
        ends.append(first - one.start)
    rows = [own.row.as_bytes(ledger.recent.epoch) for own in recents]
    table = array("i", _table(_with_padding(advance, rows, b""))).tolist()
    reads = (_with_padding(advance, part) for part in ([x.held for x in recents], starts, ends))
    slots = _slots(recents, advance.counts, advance.tokens)
    return [slots, *_numbers(advance.recent_copies)], [table, *reads]


def pack(advance: Advance, layout: Layout, ledger: Ledger) -> Indices:
    batch, tokens, counts = advance[:3]
    epoch, sequences = ledger.epoch, batch.sequences
    lengths = [one.held for one in sequences]
    shifts = [held - count - layout.history for held, count in zip(lengths, counts, strict=True)]
    recent_writes, recent_reads = _recent_parts(advance, shifts, ledger)
    rows = [one.row.as_bytes(ledger.allocator.epoch) for one in sequences]
    rows, queries = _with_padding(advance, rows, b""), counts
    if len(rows) > len(counts):
        queries = [part for count in counts for part in (count, tokens - count)]
        lengths, shifts = (_with_padding(advance, own) for own in (lengths, shifts))
    cu_seqlens = [] if queries.count(1) == len(queries) else [0, *accumulate(queries)]

    writes = _slots(sequences, counts, tokens), *_numbers(advance.copies), *recent_writes
    # The spare numbers keep a lone slot out of the host's memory, where CUDA has tiny arrays.
    for_writes, written = _joined(*writes, tail=bytes(8))
    for_reads, read = _joined(lengths, shifts, cu_seqlens, *recent_reads, tail=_table(rows))
    recent = []
    if recent_reads:
        recent = [
            written[3].reshape(len(counts), tokens),
            read[3].reshape(len(rows), -1),
            *read[4:7],
        ]
    is_long = len(counts) == 1 and counts[0] == tokens > FEW_TOKENS
    native = ext.make_indices(
        written[0].reshape(len(counts), tokens),
        read[-1].reshape(len(rows), -1),
        read[0],
        read[1],
        read[2] if cu_seqlens else None,
        layout.padding,
        layout.history + tokens,
        ledger.window,
        _first_slot(batch, shifts[0]) if is_long else None,
        recent,
    )
    copies = [written[1:3] * bool(advance.copies), written[4:6] * bool(advance.recent_copies)]
    return Indices(native, for_writes, for_reads, copies, epoch)


class Append:
    """An advance, and the layers that have taken it. None may twice: a slot is written once."""

    __slots__ = ("__weakref__", "advance", "before", "layers", "layout", "shape")

    def __init__(self, advance: Advance, layout: Layout) -> None:
        self.advance = advance
        self.layout = layout
        self.before: Append | None = None  # For a prompt on 4-bit pools, a view of its history.
        self.shape = len(advance.counts), advance.tokens
        self.layers: set[int] = set()
