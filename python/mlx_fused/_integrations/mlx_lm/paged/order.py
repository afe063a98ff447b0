"""Keeps the writes to one set of pools in order, across steps that fail and across threads.

Each write takes the pools from the one before. So a step that cannot be evaluated would fail every
later one, whoever's it is, unless the pools go back to what they were.
"""

import itertools
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from ...._extension import ext
from .indices import Append
from .leases import Leases
from .pools import Pools
from .sequences import Outcome

# How many seconds a thread waits for another to begin evaluating its step, and then for it to get
# one layer further.
_TO_BEGIN, _TO_GO_ON = 5.0, 120.0

# Tells which of two things happened first.
tick = itertools.count().__next__


class _Writer(NamedTuple):
    """The last append that was begun."""

    append: Callable[[], Append | None]
    outcome: Outcome
    layers: set[int]
    thread: threading.Thread
    began: int


class Order:
    """A node that writes to the first of `pools` writes to the others too."""

    def __init__(self, pools: list[Pools], lock: threading.RLock, is_lazy: bool) -> None:
        self.leases = Leases()
        self._pools, self._all, self._lock, self._is_lazy = pools[0], pools, lock, is_lazy
        self._writer = _Writer(lambda: None, Outcome(), set(), threading.current_thread(), -1)

    def is_this_threads(self) -> bool:
        return self._writer.thread is threading.current_thread()

    def is_last(self, append: Append) -> bool:
        return append is self._writer.append()

    def has_just_written(self, outcome: Outcome) -> bool:
        return outcome is self._writer.outcome and self.is_this_threads()

    def begin(self, append: Append) -> None:
        for pools in self._all:
            pools.save()
        outcome, thread = append.advance.outcome, threading.current_thread()
        self._writer = _Writer(weakref.ref(append), outcome, append.layers, thread, tick())

    def undo(self, since: int) -> None:
        """An older append keeps its writes, since other layers rest on it. They harm nobody."""
        if self._writer.began > since:
            self._give_up("an exception in the model")

    def settle(self) -> None:
        """Starts the writes that are still only in the graph. The caller holds the lock."""
        if self._is_lazy:
            return
        if not self.is_this_threads():
            self._wait_for_other_threads()
        if self._pending():
            try:
                mx.async_eval(list(self._pools.layers.values()))  # type: ignore[no-untyped-call]
            except Exception as error:  # The caches of that step raise it.
                self._give_up(f"{type(error).__name__}: {error}")

    def _pending(self) -> int:
        return ext.count_pending_writes(self._pools.layers.values())

    def _give_up(self, why: str) -> None:
        self._writer.outcome.error = why
        for pools in self._all:
            pools.roll_back()

    def _busy_thread(self) -> threading.Thread | None:
        """This only looks: MLX's CUDA build crashes if it waits for another thread's evaluation."""
        if thread := self.leases.writing_thread():
            return thread
        is_running = ext.has_running_writes(self._pools.layers.values())
        return self._writer.thread if is_running and self._writer.thread.is_alive() else None

    def _wait_for_other_threads(self) -> None:
        """Two threads that evaluate graphs with the same pools could wait for each other."""
        progress, deadline = None, 0.0
        while thread := self._busy_thread():
            pending = self._pending()
            has_begun = pending < max(len(self._writer.layers), 1)
            if progress != (progress := (self._writer.began, pending)):
                deadline = time.monotonic() + (_TO_GO_ON if has_begun else _TO_BEGIN)
            if time.monotonic() > deadline:
                break
            if has_begun:
                time.sleep(0.001)  # Keeping the lock gives this thread the next turn.
            else:
                threading.Condition(self._lock).wait(0.001)
        if self._pending() and (self._writer.outcome.error or not self._writer.append()):
            # No cache has these writes, and their thread may never come back to them.
            self._give_up(f"{self._writer.thread.name} not evaluating it")
        elif thread:
            raise RuntimeError(
                f"[accelerate] One thread at a time can use a model's paged caches, but "
                f"{thread.name} has a step that it has not evaluated."
            )
