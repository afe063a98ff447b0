"""Deals out the blocks of a pool.

Python's own counts of references say who holds a block. It is free again when the last holder
lets go, in whichever thread, so there is no call to forget.
"""

import heapq
import weakref
from collections import deque

BLOCK_SIZE = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class Block:
    """Each slot is written once. `filled` counts those that are spoken for.

    `previous` keeps the blocks that a window has passed, until a prefix cache takes them over.
    """

    __slots__ = ("__weakref__", "filled", "number", "previous")

    def __init__(self, number: int) -> None:
        self.number = number
        self.filled = 0
        self.previous: Block | None = None


class _Holder(weakref.ref[Block]):
    __slots__ = ("number",)
    number: int


class Allocator:
    """Gives out the lowest free number, so that a pool grows only when it is full."""

    def __init__(self) -> None:
        self.epoch = 0  # Changes whenever blocks get other numbers.
        self._holders: list[_Holder | None] = []
        self._free: list[int] = []
        # The garbage collector can drop a block in the middle of any method, so all that it does
        # is one atomic append.
        self._dropped: deque[_Holder] = deque()

    def _collect(self) -> None:
        while self._dropped:
            number = self._dropped.popleft().number
            self._holders[number] = None
            heapq.heappush(self._free, number)

    @property
    def used(self) -> int:
        self._collect()
        return len(self._holders) - len(self._free)

    def take(self) -> Block:
        self._collect()
        if not self._free:
            self._holders.append(None)  # First, so that Ctrl-C cannot free a number that is none.
            self._free.append(len(self._holders) - 1)
        block = Block(heapq.heappop(self._free))
        holder = self._holders[block.number] = _Holder(block, self._dropped.append)
        holder.number = block.number
        return block

    def unlink(self) -> bool:
        """Lets go of the blocks that windows have passed. Returns whether any became free."""
        used = self.used
        for holder in self._holders:
            if holder and (block := holder()):
                block.previous = None
        return self.used < used

    def plan_moves(self, limit: int) -> list[tuple[Block, Block]]:
        """Each block from `limit` on, and a spare one before it. `limit` is at least `used`."""
        late = [holder() for holder in self._holders[limit:] if holder]
        return [(block, self.take()) for block in late if block]

    def swap(self, moves: list[tuple[Block, Block]]) -> None:
        """Gives each block the number of its spare, once the pools have been copied."""
        self.epoch += 1
        holders = self._holders
        for block, spare in moves:
            old, new = block.number, spare.number
            moved, left = holders[old], holders[new]
            assert moved is not None
            assert left is not None
            # One statement, so that Ctrl-C cannot part a block from its holder.
            holders[new], holders[old], block.number, moved.number, spare.number, left.number = (
                moved,
                left,
                new,
                new,
                old,
                old,
            )
