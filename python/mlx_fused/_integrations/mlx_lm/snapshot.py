"""Puts back what a model's code changes in the model while it is on trial."""

import copy
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from ..._extension import ext

_PLAIN = {type(None), bool, int, float, str}


def _refill(container: Any, content: Any) -> None:
    if not isinstance(container, dict):
        if list(map(id, container)) != list(map(id, content)):
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(content)
        return
    # A module is a dict whose methods, such as update, may mean something else.
    if list(container) != list(content):
        for key in list(container):
            del container[key]
    for key, value in content.items():
        if dict.get(container, key, content) is not value:
            container[key] = value


def undoer(holders: list[Any]) -> Callable[[], None]:
    """For these dicts, lists and arrays. Until it is called, it costs far less than a Snapshot."""
    saved: list[Any] = [
        x.__copy__() if isinstance(x, mx.array) else dict(x) if isinstance(x, dict) else list(x)
        for x in holders
    ]

    def undo() -> None:
        for holder, content in zip(holders, saved, strict=True):
            (ext.point_at if isinstance(holder, mx.array) else _refill)(holder, content)

    return undo


def _set_class(value: object, cls: type) -> None:
    if type(value) is not cls:  # A built-in class refuses even itself.
        object.__setattr__(value, "__class__", cls)


def _is_record(value: object) -> bool:
    """A module, a cache or plain data. Any other object may be shared with another thread."""
    is_stateful = hasattr(type(value), "state") or hasattr(type(value), "update_and_fetch")
    is_data = is_dataclass(type(value)) or isinstance(value, SimpleNamespace)
    return (is_stateful or is_data) and hasattr(value, "__dict__")


class Snapshot(ExitStack):
    """On exit, everything that it has protected is as it was."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, tuple[object, object]] = {}  # Holds each value, to keep its id.

    def protect(self, value: Any) -> Any:
        """Protects a value and all that it holds. Returns what to use in its place until exit."""
        if type(value) in _PLAIN:
            return value
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        self._seen[id(value)] = value, value
        if isinstance(value, mx.array):
            # += points a handle at a new array. A second handle costs no memory.
            self._seen[id(value)] = value, copy.copy(value)
        elif type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            self._seen[id(value)] = value, tuple.__new__(type(value), map(self.protect, value))
        elif isinstance(value, dict):
            self.callback(_refill, value, items := {key: value[key] for key in value})
            _refill(value, {key: self.protect(item) for key, item in items.items()})
        elif isinstance(value, list | set | deque):
            self.callback(_refill, value, entries := list(value))
            _refill(value, list(map(self.protect, entries)))
        if _is_record(value):
            self.callback(_set_class, value, type(value))
            self.protect(vars(value))
        return self._seen[id(value)][1]

    def note(self, value: object) -> None:
        """Protects only an object's class and which attributes it has."""
        self.callback(_set_class, value, type(value))
        self.callback(_refill, vars(value), dict(vars(value)))
