"""Gives a module a subclass whose ``__call__`` is a hook, so that a step knows where it begins.

A subclass leaves parameters, names and isinstance as they were. The outermost hook hands its call
to the model's Owner, and csrc/accelerate/step.cpp applies the rules when a hooked call returns.
"""

import copy
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any

from ..._extension import ext
from ..._patches import original, stock_of
from .classes import transparent_subclass
from .paged import history, step
from .paged.batches import Batching, caches_in
from .paged.model import MAKE_CACHE, PAGER, Pager

_OWNER = "_mlx_fused"  # The attribute of a hooked module that the extension reads.

# Models look these functions up in their modules at each call, so that is where they are replaced.
_PLACES = [
    (module, name, (rule, number))
    for rule, places in enumerate(ext.rules().values())
    for number, (module, name) in enumerate(places)
]
_in_a_step: set[int] = set()  # Threads.
_lock = threading.Lock()


def _set_stand_ins(is_in_a_step: bool) -> None:
    """They are there while any thread is in a step. A user's patch is left where it is."""
    with _lock:
        (_in_a_step.add if is_in_a_step else _in_a_step.discard)(threading.get_ident())
        for module, name, numbers in _PLACES:
            if stock := original(module, name):
                new = partial(ext.call_stand_in, *numbers, stock) if _in_a_step else stock
                setattr(sys.modules[module], name, new)


@dataclass(frozen=True)
class Owner:
    """Runs the steps of one model, wherever its caller enters it."""

    judge: Callable[..., str | None] | None = None  # Without one, no rule applies.
    observer: object = None
    batching: Batching = Batching.STOCK
    searched: int = -1  # Bit i says whether a step's whole graph is searched for rule i.
    replayer: Callable[..., Any] | None = None

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        caches = caches_in([*args[1:], *kwargs.values()])
        call = partial(self._run, bool(caches), function)
        return step.run(call, args, kwargs, caches, self.batching, self.replayer)

    def _run(self, has_cache: bool, *call: Any) -> Any:
        """A replayed step never gets here."""
        try:
            _set_stand_ins(True)
            return ext.run_step(self.judge, self.observer, self.searched, has_cache, *call)
        finally:
            _set_stand_ins(False)

    def __deepcopy__(self, memo: object) -> "Owner":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle meets it in a module that the user has since given a class of their own."""
        return type(None), ()


def _reduce_as_stock(module: Any, protocol: int) -> Any:
    """What the module's stock class would give pickle, had it never been hooked."""
    stock: Any = stock_of(type(module))
    make, arguments, *rest = stock.__reduce_ex__(module, max(protocol, 2))
    if make.__name__ == "__newobj__":  # Pickle would insist on the module's present class.
        make = stock.__new__
    if rest and type(rest[0]) is dict:
        rest[0] = {name: value for name, value in rest[0].items() if name not in (_OWNER, PAGER)}
    return make, tuple(stock if one is type(module) else one for one in arguments), *rest


def _hooked_copy(module: Any, memo: dict[int, Any] | None = None) -> Any:
    """Unlike a pickle, a copy stays accelerated. It is deep if there is a memo."""
    twin = copy._reconstruct(module, memo, *_reduce_as_stock(module, 4))  # type: ignore[attr-defined]
    object.__setattr__(twin, "__class__", type(module))
    ours = {name: vars(module)[name] for name in vars(module).keys() & {_OWNER, PAGER}}
    vars(twin).update(copy.deepcopy(ours, memo))
    return twin


@cache
def _subclass(stock: Any, pages: bool = False, is_recurrent: bool = False) -> type:
    own: dict[str, object] = {"__reduce_ex__": _reduce_as_stock}
    own |= {name: _hooked_copy for name in ("__copy__", "__deepcopy__") if not hasattr(stock, name)}
    if any("__call__" in vars(cls) for cls in stock.__mro__):

        @wraps(stock.__call__)  # mlx-lm reads a model's signature.
        def __call__(*args: Any, **kwargs: Any) -> Any:
            return ext.call_hooked(stock.__call__, args, kwargs)

        own["__call__"] = history.recording(__call__) if is_recurrent else __call__
    if pages:
        own["make_cache"] = MAKE_CACHE
    return transparent_subclass(stock, own)


def hook(module: Any, owner: Owner, is_recurrent: bool = False) -> None:
    unhook(module)
    object.__setattr__(module, "__class__", _subclass(stock_of(type(module)), False, is_recurrent))
    vars(module)[_OWNER] = owner


def page(module: Any, pager: Pager) -> None:
    """Its make_cache then gives paged caches."""
    object.__setattr__(module, "__class__", _subclass(stock_of(type(module)), True))
    vars(module)[PAGER] = pager


def unhook(module: Any) -> None:
    object.__setattr__(module, "__class__", stock_of(type(module)))
    for name in (_OWNER, PAGER):
        vars(module).pop(name, None)
