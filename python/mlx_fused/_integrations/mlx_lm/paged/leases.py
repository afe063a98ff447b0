"""Keeps a step's blocks taken until the last kernel that was given their numbers has finished."""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from ...._extension import ext
from .sequences import Advance
from .step import Step


class _Lease(NamedTuple):
    packed: mx.array  # Every node and kernel of the step refers to it.
    advance: Advance  # Holds the blocks.
    step: Callable[[], Step | None]
    thread: threading.Thread


class Leases:
    def __init__(self) -> None:
        self._leases: list[_Lease] = []

    def add(self, step: Step, packed: mx.array) -> None:
        lease = _Lease(packed, step.advance, weakref.ref(step), threading.current_thread())
        self._leases.append(lease)

    def end_finished(self) -> None:
        self._leases = [lease for lease in self._leases if not ext.is_unused(lease.packed)]

    def busy_thread(self) -> threading.Thread | None:
        """Another thread that has work on the pools in a graph, or in a queue."""
        for lease in self._leases:
            if step := lease.step():
                step.indices = None  # They refer to the array too, and can be packed again.
        self.end_finished()
        others = {lease.thread for lease in self._leases} - {threading.current_thread()}
        return next((thread for thread in others if thread.is_alive()), None)
