"""Decides which steps are traced, and keeps a bounded number of the traces."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from ...._extension import ext
from ..paged.batches import Call
from .step import Step, Trace, Untraceable
from .trace import trace

MOST_TRACES = 64

# A kind of step is traced when it comes up for this time. Many come up only once or twice.
_SIGHTINGS = 3
_MOST_KINDS = 1024  # Whose sightings are counted.

# A trace takes as long as a few steps, and is paid for from a credit. That grows by this much with
# each step, so tracing never takes more than a small share of the time, or of what replay saves.
_FULL_CREDIT, _WITHOUT_REPLAY, _WITH_REPLAY = 16, 1 / 128, 1 / 8


@dataclass
class Status:
    """What replay has done for a model so far."""

    why: str | None = None  # Of the last step that could not be traced.
    traces: int = 0
    replayed_steps: int = 0


class Replayer:
    """Stands in for the call of one model. With `is_eager` it traces at first sight."""

    def __init__(self, status: Status, is_eager: bool = False) -> None:
        self._status, self._needed = status, 1 if is_eager else _SIGHTINGS
        self._traces: OrderedDict[Any, Trace | None] = OrderedDict()  # None if it cannot be traced.
        self._sightings: dict[Any, int] = {}
        self._credit = float(_FULL_CREDIT)
        # Copies of a model share this, but not the lock of their pools.
        self._lock = threading.Lock()

    def __call__(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], caches: list[Any]
    ) -> Any:
        try:
            step = Step(args, kwargs, caches)
        except Untraceable as why:
            self._status.why = str(why)
            return call(args, kwargs)
        if not step.is_decoding():
            return call(args, kwargs)
        contents = ext.Contents(args[0])
        with self._lock:
            found = self._find(call, step, (id(args[0]), contents.fingerprint, step.key()))
            earned = _WITH_REPLAY if found else _WITHOUT_REPLAY
            self._credit = min(self._credit + earned, _FULL_CREDIT)
            self._status.replayed_steps += bool(found)
        return step.replay(found, contents) if found else call(args, kwargs)

    def _find(self, call: Call, step: Step, key: Any) -> Trace | None:
        if key in self._traces:
            self._traces.move_to_end(key)
            return self._traces[key]
        if len(self._sightings) >= _MOST_KINDS:
            self._sightings.clear()
        self._sightings[key] = self._sightings.get(key, 0) + 1
        if self._sightings[key] < self._needed or self._credit < 1:
            return None
        del self._sightings[key]
        self._credit -= 1
        self._status.traces += 1
        try:
            self._traces[key] = trace(call, step)
        except Untraceable as why:
            self._traces[key], self._status.why = None, str(why)
        if len(self._traces) > MOST_TRACES:
            self._traces.popitem(last=False)
        return self._traces[key]
