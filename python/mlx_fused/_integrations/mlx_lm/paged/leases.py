"""Keeps a step's blocks taken until the last kernel that was given their numbers has finished."""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from ...._extension import ext
from .indices import Append, Indices, pack
from .sequences import Advance, Ledger


class _Lease(NamedTuple):
    for_writes: mx.array
    for_reads: mx.array
    advance: Advance  # Holds the blocks.
    thread: threading.Thread


class Leases:
    def __init__(self) -> None:
        self._leases: list[_Lease] = []
        # Only the last indices are kept, so that the leases of idle caches end.
        self._last: tuple[Callable[[], Append | None], Indices] | None = None

    def indices(self, append: Append, ledger: Ledger) -> Indices:
        last = self._last
        if not last or last[0]() is not append or last[1].epoch != ledger.epoch:
            before = self.indices(append.before, ledger).native if append.before else None
            indices = pack(append.advance, append.layout, ledger)._replace(before=before)
            thread = threading.current_thread()
            self._leases.append(
                _Lease(indices.for_writes, indices.for_reads, append.advance, thread)
            )
            last = self._last = weakref.ref(append), indices
        return last[1]

    def end_finished(self) -> None:
        self._last = None
        self._leases = [one for one in self._leases if not all(map(ext.is_unused, one[:2]))]

    def writing_thread(self) -> threading.Thread | None:
        """Another thread that has writes in a graph or in a queue. A reader is in nobody's way."""
        self.end_finished()
        for for_writes, _, advance, thread in self._leases:
            is_other = thread is not threading.current_thread() and thread.is_alive()
            if is_other and not advance.outcome.error and not ext.is_unused(for_writes):
                return thread
        return None
