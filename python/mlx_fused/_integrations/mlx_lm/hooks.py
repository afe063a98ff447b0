"""Gives an attention module, and its RoPE and norm modules, subclasses with a hooked __call__.

A subclass leaves parameters, names and isinstance as they were. csrc/accelerate has the hooks.
"""

import copy
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import mlx.core as mx

from ..._extension import ext
from ..._ops.rotary import Rotary
from ..._patches import (
    caller_of,
    function_of,
    is_from_mlx,
    is_function_of,
    is_method_of,
    is_native,
    stock_of,
)
from . import caches
from .classes import transparent_subclass
from .paged.model import MAKE_CACHE, PAGER, Pager

# What a hooked module keeps for its hook: an attention module's status, a Rotary, or what a norm
# adds to its weight.
_STATE = "_mlx_fused"

# The module's attributes at the time that its state was worked out. The extension writes it.
_SETTINGS = "_mlx_fused_settings"

_OURS = (_STATE, _SETTINGS, PAGER)

NOT_RUN = "a decoding step does not run it"


class Ineligible(Exception):
    """Why a module cannot be fused."""


def _check_settings_are_stored(module: Any) -> None:
    """A hook notices a new value in a module or its class, but not one that code works out."""
    import mlx.nn as nn

    stock = stock_of(type(module))
    read = caller_of(stock).__call__.__code__.co_names
    for name in (*read, "__getattr__", "__getattribute__", "__getitem__"):
        owner = next((cls for cls in stock.__mro__ if name in vars(cls)), object)
        if owner in nn.Module.__mro__ or isinstance(value := vars(owner)[name], int | float | None):
            continue
        if not (is_from_mlx(owner) and is_method_of(owner, name, value)):
            raise Ineligible(f"its {stock.__name__} takes {name} from its class")


def _read_rope(module: Any) -> Rotary:
    name, owner = type(module).__name__, caller_of(type(module))
    if is_from_mlx(owner) and not is_method_of(owner, "__call__", owner.__call__):
        raise Ineligible(f"its {name} is patched")
    if not is_native("rope", mx.fast.rope):
        raise Ineligible("mx.fast.rope is patched")
    try:
        rotary = Rotary.from_module(module)
    except (TypeError, ValueError) as error:
        raise Ineligible(f"no Rotary describes its {name}") from error
    _check_settings_are_stored(module)
    return rotary


def _read_norm(module: Any) -> float:
    """What an RMSNorm adds to its weight: 0, or 1 as in Gemma."""
    owner, weight = caller_of(type(module)), module.get("weight")
    # A class or a patch of the user's has to run, even if it computes the same.
    if not (is_from_mlx(owner) and is_method_of(owner, "__call__", owner.__call__)):
        raise Ineligible("it is not MLX's or mlx-lm's own")
    _check_settings_are_stored(module)
    is_vector = isinstance(weight, mx.array) and weight.ndim == 1
    if len(module) != 1 or not is_vector or not isinstance(getattr(module, "eps", None), float):
        raise Ineligible("it has more or less than a weight and an epsilon")

    # Models define norm classes of their own, so this asks what the module computes.
    x = mx.sin(mx.arange(2.0 * weight.size)).reshape(1, 1, 2, weight.size) + 0.5
    x = x * mx.array([[1], [module.eps**0.5 or 1]])
    twin = copy.copy(module)
    unhook(twin)
    twin["weight"] = weight = mx.cos(mx.arange(float(weight.size)))
    try:
        normed = twin(x)
        for shift in (0.0, 1.0):
            if mx.allclose(normed, mx.fast.rms_norm(x, weight + shift, module.eps), 1e-5, 1e-6):
                return shift
    except (TypeError, ValueError) as error:
        raise Ineligible("it does not take heads alone") from error
    raise Ineligible("it is not an RMSNorm")


_READERS = {"rope": _read_rope, "norm": _read_norm}


def _read_again(role: str, module: Any) -> bool:
    """Renews the state of a module that has been changed, or else lets it run stock."""
    try:
        _set_state(module, _READERS[role](module))
    except Ineligible:
        unhook(module)
        return False
    return True


def _attention_call(stock: type, known: tuple[caches.Known, ...]) -> object:
    from mlx_lm.models import base

    def make_mask(*arguments: Any) -> Any:
        """What a mask is compared with. A patch might hide other keys than its arguments say."""
        make = base.create_causal_mask
        return make(*arguments) if is_function_of(base, "create_causal_mask", make) else None

    name = "quantized_scaled_dot_product_attention"
    quantized = base, name, partial(is_function_of, base, name)
    plain = function_of(mx.fast, "scaled_dot_product_attention")
    return ext.attention_call(stock, known, plain, quantized, make_mask)


def _hooked_call(stock: type, role: str, known: tuple[caches.Known, ...]) -> object:
    if role == "attention":
        return _attention_call(stock, known)
    make, op = (ext.rope_call, "rope") if role == "rope" else (ext.norm_call, "rms_norm")
    call = (stock, "__call__", partial(is_method_of, caller_of(stock), "__call__"))
    return make(stock, [call, function_of(mx.fast, op)], partial(_read_again, role))


def _subclass(stock: type, role: str) -> Any:
    return _subclass_knowing(stock, role, caches.classes() if role == "attention" else ())


def _reduce_as_stock(module: Any, protocol: int) -> Any:
    """What the module's stock class would give pickle, had it never been hooked."""
    stock: Any = stock_of(type(module))
    make, arguments, *rest = stock.__reduce_ex__(module, max(protocol, 2))
    if make.__name__ == "__newobj__":  # Pickle would insist on the module's present class.
        make = stock.__new__
    if rest and type(rest[0]) is dict:
        rest[0] = {name: value for name, value in rest[0].items() if name not in _OURS}
    return make, tuple(stock if one is type(module) else one for one in arguments), *rest


def _hooked_copy(module: Any, memo: dict[int, Any] | None = None) -> Any:
    """Unlike a pickle, a copy stays accelerated. It is deep if there is a memo."""
    twin = copy._reconstruct(module, memo, *_reduce_as_stock(module, 4))  # type: ignore[attr-defined]
    object.__setattr__(twin, "__class__", type(module))
    ours = {name: vars(module)[name] for name in vars(module).keys() & {_STATE, PAGER}}
    vars(twin).update(copy.deepcopy(ours, memo))
    return twin


@cache
def _subclass_knowing(stock: Any, role: str, known: tuple[caches.Known, ...]) -> Any:
    own: dict[str, object] = {"make_cache": MAKE_CACHE}
    if role != "model":
        own = {"__call__": _hooked_call(stock, role, known)}
    own |= {name: _hooked_copy for name in ("__copy__", "__deepcopy__") if not hasattr(stock, name)}
    return transparent_subclass(stock, own | {"__reduce_ex__": _reduce_as_stock})


def _set_state(module: Any, state: object) -> None:
    vars(module)[_STATE] = state
    ext.remember_settings(module)


def _attach(module: Any, role: str, state: object) -> None:
    unhook(module)
    object.__setattr__(module, "__class__", _subclass(module.__class__, role))
    if role in _READERS:
        _set_state(module, state)
    else:
        vars(module)[PAGER if role == "model" else _STATE] = state


def page(model: Any, pager: Pager) -> None:
    _attach(model, "model", pager)


def unhook(module: Any) -> None:
    object.__setattr__(module, "__class__", stock_of(type(module)))
    for name in _OURS:
        vars(module).pop(name, None)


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


@dataclass(frozen=True)
class Layer:
    """An attention module, and the role and state of each child that a hook can stand in for.

    Where a reason is given, that part of the layer runs stock.
    """

    attention: Any
    children: list[tuple[Any, str, object]]
    no_fusion: str | None = None
    no_attention: str | None = None
    slower: frozenset[tuple[str, str]] = frozenset()  # The kernels that lose, and on which caches.

    @classmethod
    def read(cls, attention: Any) -> "Layer":
        """Changes nothing."""
        modules = _children(attention)
        children: list[tuple[Any, str, object]]
        try:
            children = [(rope, "rope", _read_rope(rope)) for rope in modules if _is_rope(rope)]
        except Ineligible as reason:
            return cls(attention, [], str(reason))
        if not children:
            return cls(attention, [], "it has no RoPE module")
        for module in modules:
            if "norm" in type(module).__name__.lower():
                with suppress(Ineligible):  # This norm then runs stock, before the fused op.
                    children.append((module, "norm", _read_norm(module)))
        return cls(attention, children)

    def hook(self) -> dict[str, Any]:
        """Returns its status: whether a call has been "fused", and the last "obstacle" to that."""
        status: dict[str, Any] = {"fused": False, "obstacle": NOT_RUN}
        status |= {name: True for name in ("no_fusion", "no_attention") if getattr(self, name)}
        if self.slower:
            status["slower"] = set(self.slower)
        for child in () if self.no_fusion else self.children:
            _attach(*child)
        _attach(self.attention, "attention", status)
        return status
