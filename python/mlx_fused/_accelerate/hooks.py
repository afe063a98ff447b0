"""Watches a model's own forward code, by giving some of its modules a subclass.

A norm or a RoPE module still returns its stock, lazy result, and notes what it was given. While an
attention module runs, its cache's update_and_fetch is ours. If the keys that arrive there are a
noted result, one fused op takes the place of all those stock nodes, which are then never evaluated.
"""

import copy
import re
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mlx.core as mx

from .._extension import ext
from .._rotary import Rotary
from . import caches
from .fusion import Notes, Obstacle, fuse

# What a hooked module keeps: a Layer, a Rotary, or what a norm adds to its weight.
_STATE = "_mlx_fused"


class Ineligible(Exception):
    """Why a module cannot be fused."""


class _Running(threading.local):
    notes: Notes | None = None  # Those of the attention call that this thread is in.


_running = _Running()


class Layer:
    """One attention module."""

    def __init__(self, modules: list[Any]) -> None:
        self.modules = modules
        self.has_fused = False
        self.obstacle = "it is not given a cache of a known class"

    def update(self, notes: Notes, cache: Any, keys: mx.array, values: mx.array) -> Any:
        try:
            fetched = fuse(notes, cache, keys, values)
        except Obstacle as obstacle:
            self.obstacle = str(obstacle)
        else:
            self.has_fused = True
            return fetched
        caches.disown(cache)
        return type(cache).update_and_fetch(cache, keys, values)


def _attention_call(stock: Any) -> Callable[..., Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        found = caches.among((*args, *kwargs.values()))
        if not found or ext.is_tracing():
            return stock.__call__(self, *args, **kwargs)
        layer, outer, notes = self._mlx_fused, _running.notes, Notes()
        try:
            _running.notes = notes
            for one in found:
                one.update_and_fetch = partial(layer.update, notes, one)
            return stock.__call__(self, *args, **kwargs)
        finally:
            _running.notes = outer
            for one in found:
                vars(one).pop("update_and_fetch", None)

    return __call__


def _rope_call(stock: Any) -> Callable[..., Any]:
    def __call__(self: Any, x: mx.array, offset: Any = 0, *args: Any, **kwargs: Any) -> Any:
        result = stock.__call__(self, x, offset, *args, **kwargs)
        notes = _running.notes
        if notes is not None and not args and not kwargs:
            notes.add_rotation(self._mlx_fused, x, offset, result)
        return result

    return __call__


def _norm_call(stock: Any) -> Callable[..., Any]:
    def __call__(self: Any, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        result = stock.__call__(self, x, *args, **kwargs)
        notes = _running.notes
        if notes is not None and not args and not kwargs:
            notes.add_norm(x, self["weight"], self._mlx_fused, self.eps, result)
        return result

    return __call__


_CALLS = {"attention": _attention_call, "rope": _rope_call, "norm": _norm_call}


def _blank(stock: type, role: str) -> Any:
    return dict.__new__(_subclass(stock, role))


@cache
def _subclass(stock: Any, role: str) -> Any:
    def __reduce_ex__(self: Any, protocol: int) -> Any:
        """Pickle finds classes by name, which would give the stock one."""
        return _blank, (stock, role), vars(self), None, iter(self.items())

    def __setattr__(self: Any, name: str, value: Any) -> None:
        """A RoPE module that is changed no longer matches its Rotary, so it runs stock."""
        if role == "rope" and name != "_training":
            unhook(self)
        stock.__setattr__(self, name, value)

    members = {
        "__call__": _CALLS[role](stock),
        "__reduce_ex__": __reduce_ex__,
        "__setattr__": __setattr__,
        "__module__": stock.__module__,
        "_stock_class": stock,
    }
    return type(stock.__name__, (stock,), members)


def _attach(module: Any, role: str, state: object) -> None:
    unhook(module)
    vars(module)[_STATE] = state
    object.__setattr__(module, "__class__", _subclass(module.__class__, role))


def unhook(module: Any) -> None:
    if stock := vars(type(module)).get("_stock_class"):
        object.__setattr__(module, "__class__", stock)
        del vars(module)[_STATE]


def _children(module: Any) -> list[Any]:
    import mlx.nn as nn

    return [child for child in module.values() if isinstance(child, nn.Module)]


def _is_rope(module: Any) -> bool:
    name = type(module).__name__
    return bool(re.search("rope|rotary", name, re.IGNORECASE)) and not _children(module)


def is_attention(module: Any) -> bool:
    children = _children(module)
    if any(map(_is_rope, children)):
        return True
    named = re.search("Attention|Attn|MLA", type(module).__name__)
    return bool(named and children) and not any(map(is_attention, children))


def _weight_shift(module: Any) -> float | None:
    """What an RMSNorm adds to its weight: 0, or 1 as in Gemma. None for any other module."""
    if list(module) != ["weight"] or not isinstance(getattr(module, "eps", None), float):
        return None
    if not isinstance(module["weight"], mx.array) or module["weight"].ndim != 1:
        return None
    # Models define norm classes of their own, so this asks what the module computes.
    size = module["weight"].size
    x = mx.sin(mx.arange(2.0 * size)).reshape(1, 1, 2, size) + 0.5
    x = x * mx.array([[1], [module.eps**0.5 or 1]])
    twin = copy.copy(module)
    twin["weight"] = weight = mx.cos(mx.arange(float(size)))
    try:
        normed = twin(x)
        matches = (
            s
            for s in (0.0, 1.0)
            if mx.allclose(normed, mx.fast.rms_norm(x, weight + s, module.eps), 1e-5, 1e-6)
        )
        return next(matches, None)
    except (TypeError, ValueError):
        return None


def hook(attention: Any) -> Layer:
    children = _children(attention)
    ropes = [child for child in children if _is_rope(child)]
    if not ropes:
        raise Ineligible("it has no RoPE module")
    try:
        rotaries = [Rotary.from_module(rope) for rope in ropes]
    except (TypeError, ValueError) as error:
        names = ", ".join(sorted({type(rope).__name__ for rope in ropes}))
        raise Ineligible(f"no Rotary describes its {names}") from error
    for rope, rotary in zip(ropes, rotaries, strict=True):
        _attach(rope, "rope", rotary)

    layer = Layer([attention, *ropes])
    for child in children:
        if "norm" in type(child).__name__.lower() and (shift := _weight_shift(child)) is not None:
            _attach(child, "norm", shift)
            layer.modules.append(child)
    _attach(attention, "attention", layer)
    return layer
