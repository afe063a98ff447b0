"""Gives an attention module, and its RoPE and norm modules, subclasses with a hooked __call__.

A subclass leaves parameters, names and isinstance as they were. csrc/accelerate has the hooks.
"""

import copy
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx

from ..._extension import ext
from ..._ops.rotary import Rotary
from . import caches

# What a hooked module keeps for its hook: a Layer's status, a Rotary, or what a norm adds to its
# weight.
_STATE = "_mlx_fused"


class Ineligible(Exception):
    """Why a module cannot be fused."""


@dataclass(frozen=True)
class Layer:
    modules: list[Any]
    status: dict[str, Any]  # Whether a call has been "fused", and the last "obstacle" to that.


def _hooked_call(stock: type, role: str) -> object:
    if role == "attention":
        return ext.attention_call(stock, caches.updates())
    return ext.rope_call(stock) if role == "rope" else ext.norm_call(stock)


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
        "__call__": _hooked_call(stock, role),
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

    layer = Layer(
        [attention, *ropes], {"fused": False, "obstacle": "it is given no cache of a known class"}
    )
    for child in children:
        if "norm" in type(child).__name__.lower() and (shift := _weight_shift(child)) is not None:
            _attach(child, "norm", shift)
            layer.modules.append(child)
    _attach(attention, "attention", layer.status)
    return layer
