"""Which blocks each sequence of a batch has, and what a step does to them.

Sequences and batches never change: a step makes new ones. So a copy of a cache is one more
reference, and all layers of a model can share one batch, which is worked out once.
"""

import weakref
from array import array
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from .blocks import BLOCK_SIZE, Allocator, Block, blocks_for

# A window keeps this many tokens more than it needs, so that drafts can be taken back.
MARGIN = 64

# Beside 4-bit pools, a query reads this many earlier tokens unquantized, as kRecentKeys says. They
# have a margin too, but a deeper trim only leaves fewer of them.
RECENT, RECENT_MARGIN = 64, 16


def _numbers_of(blocks: Iterable[Block]) -> bytes:
    return array("i", [block.number for block in blocks]).tobytes()


class Row:
    """A row of the block table. It outlasts the steps that add no block, and so do its bytes."""

    __slots__ = ("_bytes", "_epoch", "blocks")

    def __init__(self, blocks: tuple[Block, ...]) -> None:
        self.blocks = blocks
        self._bytes, self._epoch = b"", -1

    def spliced(self, begin: int, end: int, more: Iterable[Block] = ()) -> "Row":
        """Some of its blocks, and then others. Only the new ones cost time in Python."""
        row = Row(self.blocks[begin:end] + (more := tuple(more)))
        row._bytes = self._bytes[4 * begin : 4 * end] + _numbers_of(more)
        row._epoch = self._epoch
        return row

    def as_bytes(self, epoch: int) -> bytes:
        if self._epoch != epoch:
            self._bytes = _numbers_of(self.blocks)
            self._epoch = epoch
        return self._bytes


class Outcome:
    """Why the writes of a step were lost, if they were."""

    error: str | None = None


class Sequence(NamedTuple):
    row: Row = Row(())
    start: int = 0  # The tokens in the blocks that a window has freed.
    length: int = 0
    outcome: Outcome = Outcome()  # Of its last step.
    first: int = 0  # A window that was a dense cache has no keys before this token.
    recent: "Sequence | None" = None  # Its last tokens, in the blocks of unquantized pools.

    @property
    def held(self) -> int:
        return self.length - self.start

    def identity(self) -> tuple[object, ...]:
        """A block only ever follows one row of blocks, so the last one stands for all."""
        return *self.row.blocks[-1:], *self[1:-1], self.recent and self.recent.identity()

    def within(self, window: int | None, margin: int = MARGIN) -> "Sequence":
        """Without the blocks that lie wholly before the window and its margin."""
        passed = (self.held - window - margin) // BLOCK_SIZE if window else 0
        if passed <= 0:
            return self
        row = self.row.spliced(passed, len(self.row.blocks))
        return self._replace(row=row, start=self.start + passed * BLOCK_SIZE)

    def trimmed(self, tokens: int) -> "Sequence":
        length = self.length - tokens
        if length <= 0:
            return Sequence()
        row = self.row.spliced(0, blocks_for(length - self.start))
        return self._replace(row=row, length=length, recent=recent_until(self.recent, length))

    def recent_for(self, count: int) -> tuple["Sequence", int]:
        """What a step of `count` tokens appends its recent ones to, and how many those are."""
        length, end = self.length, self.length + count
        start = (end - RECENT - RECENT_MARGIN) // BLOCK_SIZE * BLOCK_SIZE
        if start > length:
            return Sequence(start=start, length=start), end - start
        if self.recent:
            return self.recent.within(RECENT, RECENT_MARGIN), count
        return Sequence(start=length - length % BLOCK_SIZE, length=length, first=length), count


def recent_until(recent: Sequence | None, length: int) -> Sequence | None:
    """What is left of a sequence's recent tokens if it is cut to this length."""
    if recent is None or length <= max(recent.start, recent.first):
        return None
    return recent.trimmed(recent.length - length)


class Batch:
    """`is_ragged` tells a merged batch from one cache that was given several rows of tokens.

    While prompts are padded on the right, `quotas` has the real tokens that each has still to get.
    """

    __slots__ = ("__weakref__", "is_ragged", "memo", "quotas", "sequences")

    def __init__(
        self, sequences: tuple[Sequence, ...], is_ragged: bool, quotas: tuple[int, ...] | None
    ) -> None:
        self.sequences = sequences
        self.is_ragged = is_ragged
        self.quotas = quotas
        self.memo: dict[object, Any] = {}  # For what the layers derive from it.

    def check(self) -> None:
        for sequence in self.sequences:
            if sequence.outcome.error:
                raise RuntimeError(
                    f"[accelerate] This cache lacks the keys of a step that failed with "
                    f"{sequence.outcome.error}"
                )

    def history(self, limit: int | None) -> list[int]:
        """How many of each sequence's tokens the model is shown."""
        return [one.length if limit is None else min(one.held, limit) for one in self.sequences]


Copies = list[tuple[Block, Block]]  # Shared blocks, and the own ones that they are copied to.


class Advance(NamedTuple):
    """What a step changes."""

    batch: Batch  # Afterwards.
    tokens: int  # In each row, padding included.
    counts: list[int]  # Without padding.
    copies: Copies
    recent_copies: Copies
    outcome: Outcome

    @classmethod
    def of_nothing(cls, batch: Batch) -> "Advance":
        return cls(batch, 0, [0] * len(batch.sequences), [], [], Outcome())


class Ledger:
    """The bookkeeping of the layers that have one window."""

    def __init__(self, window: int | None, has_recent: bool = False) -> None:
        self.window = window
        self.allocator = Allocator()
        self.recent = Ledger(RECENT) if has_recent else None
        self._batches: weakref.WeakValueDictionary[object, Batch] = weakref.WeakValueDictionary()

    @property
    def epoch(self) -> int:
        return self.allocator.epoch + (self.recent.epoch if self.recent else 0)

    def batch(
        self,
        sequences: Iterable[Sequence],
        is_ragged: bool = False,
        quotas: tuple[int, ...] | None = None,
    ) -> Batch:
        """mlx-lm changes a batch once for each layer. They all get the same object."""
        sequences = tuple(sequences)
        key = *(one.identity() for one in sequences), is_ragged, quotas
        batch = self._batches.get(key)
        if batch is None:
            batch = self._batches[key] = Batch(sequences, is_ragged, quotas)
        return batch

    def can_trim(self, batch: Batch, tokens: int) -> bool:
        """Whether each sequence would still have its window."""
        return all(
            one.length - tokens - (self.window or 0) >= first
            for one in batch.sequences
            if (first := max(one.start, one.first))
        )

    def advance(self, batch: Batch, rows: int, tokens: int, links: bool = False) -> Advance:
        """Finds slots for a step's tokens. An empty cache takes any number of rows.

        With `links`, each new block holds the one before it.
        """
        sequences = batch.sequences
        if len(sequences) != rows:
            if batch.is_ragged or sequences[0].length:
                raise ValueError(
                    f"[accelerate] The cache has {len(sequences)} sequences, "
                    f"but got keys for {rows}."
                )
            sequences = (Sequence(),) * rows
        counts, quotas = [tokens] * rows, batch.quotas
        if quotas is not None:
            counts = [min(quota, tokens) for quota in quotas]
            quotas = tuple(quota - count for quota, count in zip(quotas, counts, strict=True))
        advance = Advance(Batch((), batch.is_ragged, quotas), tokens, counts, [], [], Outcome())
        advance.batch.sequences = tuple(
            self._stepped(one, count, advance, links) if count else one
            for one, count in zip(sequences, counts, strict=True)
        )
        return advance

    def _stepped(self, one: Sequence, count: int, advance: Advance, links: bool) -> Sequence:
        recent = None
        if self.recent:
            recent = self.recent._grown(*one.recent_for(count), advance.recent_copies)
        grown = self._grown(one.within(self.window), count, advance.copies, links)
        return Sequence(*grown[:3], advance.outcome, grown.first, recent)

    def _grown(self, one: Sequence, count: int, copies: Copies, links: bool = False) -> Sequence:
        row, start, length, outcome, first, _ = one
        fill = length % BLOCK_SIZE
        # Whoever has filled a block may go on in it. Every other holder needs a copy.
        last = row.blocks[-1] if fill and row.blocks else None
        keeps_last = last is not None and last.filled == fill
        if last and keeps_last:
            last.filled = min(fill + count, BLOCK_SIZE)
        if not keeps_last or fill + count > BLOCK_SIZE:
            kept = (length - start) // BLOCK_SIZE + keeps_last
            end = length - start + count
            fresh = [self.allocator.take() for _ in range(kept, blocks_for(end))]
            for index, block in enumerate(fresh, kept):
                block.filled = min(end - index * BLOCK_SIZE, BLOCK_SIZE)
            if last and not keeps_last:
                copies.append((last, fresh[0]))
            row = row.spliced(0, kept, fresh)
            if links:
                for previous, block in pairwise(row.blocks[max(kept - 1, 0) :]):
                    block.previous = previous
        return Sequence(row, start, length + count, outcome, first)


def steps_of(batch: Batch, rows: int, tokens: int) -> list[tuple[Sequence, int]]:
    """Each sequence that a step adds tokens to, and how many."""
    if len(batch.sequences) != rows:
        return [(Sequence(), tokens)] * rows
    pairs = zip(batch.sequences, batch.quotas or [tokens] * rows, strict=True)
    return [(one, count) for one, quota in pairs if (count := min(quota, tokens))]


def blocks_wanted(steps: Iterable[tuple[Sequence, int]]) -> int:
    """How many a ledger would take for these."""
    wanted, continued = 0, set()
    for one, count in steps:
        fill = one.length % BLOCK_SIZE
        wanted += blocks_for(fill + count)
        if fill and one.row.blocks and (last := one.row.blocks[-1]).filled == fill:
            continued.add(last)
    return wanted - len(continued)


def slots_of(sequence: Sequence, count: int) -> list[int]:
    """Those of its last `count` tokens."""
    slots: list[int] = []
    token, end = sequence.held - count, sequence.held
    while token < end:
        column, offset = divmod(token, BLOCK_SIZE)
        first = sequence.row.blocks[column].number * BLOCK_SIZE + offset
        run = min(BLOCK_SIZE - offset, end - token)
        slots += range(first, first + run)
        token += run
    return slots
