"""Lets a gated delta layer give its last tokens back, as drafting needs.

A recurrent state cannot be cut back. So a cache keeps up to three earlier states, and the layer's
inputs since the first. To trim, the layer runs again from one of those on the inputs that stay.
Only its states are ever evaluated from that run.
"""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from operator import is_
from typing import Any, NamedTuple

import mlx.core as mx

# At least this many tokens can be taken back. It is also the most that the fused step takes.
MARGIN = 16

# A longer step is a prompt, whose inputs would be too large to keep for all layers.
LONGEST_STEP = 256

_HISTORY = "_mlx_fused_history"  # The attribute of a cache that keeps one.
_CACHE = object()  # Marks the cache's place among a layer's arguments.


class Stretch(NamedTuple):
    """The states at some token, and the inputs that followed."""

    states: tuple[Any, ...]
    inputs: tuple[mx.array, ...] = ()
    tokens: int = 0


class Layer(NamedTuple):
    """A layer, with the arguments that follow its input."""

    module: "weakref.ref[Any]"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, x: mx.array, cache: Any) -> None:
        args = (cache if one is _CACHE else one for one in self.args)
        kwargs = {name: cache if one is _CACHE else one for name, one in self.kwargs.items()}
        if (module := self.module()) is None:
            raise ValueError("[accelerate] trim needs the cache's model, but that is gone.")
        module(x, *args, **kwargs)


@dataclass(frozen=True, slots=True)
class History:
    """It never changes, so copies of a cache can share it."""

    states: tuple[
        Any, ...
    ] = ()  # The handles that it leads to. It is void if the cache has others.
    stretches: tuple[Stretch, ...] = ()
    length: int | None = None  # Of the whole sequence, if that is known.
    layer: Layer | None = None
    has_refused: bool = False  # A trim, since the last step.

    def __deepcopy__(self, memo: dict[int, Any]) -> "History":
        return replace(self, states=copy.deepcopy(self.states, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def of(cache: Any) -> History | None:
    """None if the cache keeps none."""
    history: History | None = getattr(cache, _HISTORY, None)
    if history and not (history.states and all(map(is_, history.states, cache.cache))):
        return History(length=0 if cache.empty() else None)
    return history


def begin(cache: Any, length: int | None = None) -> Any:
    """Makes one of mlx-lm's recurrent caches keep a history, from its present states on."""
    from mlx_lm.models.cache import ArraysCache

    if type(cache) is ArraysCache:
        states = () if cache.empty() else tuple(cache.cache)
        setattr(cache, _HISTORY, History(states, length=length))
    return cache


def length_after_refusal(cache: Any) -> int:
    """Zero if it has not just refused a trim, or if its length is not known."""
    return (history.length or 0) if (history := of(cache)) and history.has_refused else 0


def nbytes(cache: Any) -> int:
    stretches = history.stretches if (history := of(cache)) else ()
    kept = (x for one in stretches if one.tokens for x in (*one.states, *one.inputs))
    return sum(x.nbytes for x in kept if x is not None)


def _with_new_stretch(stretches: list[Stretch], states: tuple[Any, ...]) -> list[Stretch]:
    """The last two become one while they are short, so that there are never more than three."""
    stretches = [one for one in stretches if one.tokens]
    if len(stretches) > 1 and (first := stretches[-2]).tokens < MARGIN:
        last = stretches.pop()
        stretches[-1] = Stretch(
            first.states, first.inputs + last.inputs, first.tokens + last.tokens
        )
    return [*stretches, Stretch(states)]


def _extended(stretches: list[Stretch], states: tuple[Any, ...], x: mx.array) -> list[Stretch]:
    # Several tokens are likely to be drafts, which are then taken back from just before them.
    if not stretches or stretches[-1].tokens >= MARGIN or x.shape[1] > 1:
        stretches = _with_new_stretch(stretches, states)
    last = stretches[-1]
    stretches[-1] = Stretch(last.states, (*last.inputs, x), last.tokens + x.shape[1])
    while sum(one.tokens for one in stretches[1:]) >= MARGIN:
        del stretches[0]
    return stretches


def _layer_of(args: tuple[Any, ...], kwargs: dict[str, Any], cache: Any) -> Layer:
    return Layer(
        weakref.ref(args[0]),
        tuple(_CACHE if one is cache else one for one in args[2:]),
        {name: _CACHE if one is cache else one for name, one in kwargs.items()},
    )


def add_step(cache: Any, old: History, states: tuple[Any, ...], x: mx.array, layer: Layer) -> None:
    """The layer has just taken the cache on from `states`, at which its history was `old`."""
    is_kept = x.shape[1] <= LONGEST_STEP
    stretches = tuple(_extended(list(old.stretches), states, x)) if is_kept else ()
    length = None if old.length is None else old.length + x.shape[1]
    setattr(cache, _HISTORY, History(tuple(cache.cache), stretches, length, layer))


def recording(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the ``__call__`` of a layer that takes ``[B, T, N]`` first, and a cache."""

    @wraps(call)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        rest = [one for one in (*args[2:], *kwargs.values()) if one is not None]
        # With a mask or any other argument, the tokens could not be run again alone.
        if len(rest) != 1 or len(args) < 2 or not (old := of(cache := rest[0])):
            return call(*args, **kwargs)
        x, states = copy.copy(args[1]), tuple(cache.cache)
        out = call(*args, **kwargs)
        add_step(cache, old, states, x, old.layer or _layer_of(args, kwargs, cache))
        return out

    return recorded


def trim(cache: Any, n: int) -> int:
    """As a cache's ``trim``. If it raises, the cache is as it was."""
    old = of(cache) or History()
    n = n if old.length is None else min(n, old.length)
    stretches = list(old.stretches)
    held = sum(one.tokens for one in stretches)
    if not 0 <= n <= held:
        setattr(cache, _HISTORY, replace(old, has_refused=True))
        raise ValueError(
            f"[accelerate] trim needs a count from 0 to {held} for this gated delta layer, but got "
            f"{n}. It can give back its last {MARGIN} tokens, unless they came in a step of more "
            f"than {LONGEST_STEP}, with a mask, or while its model was not accelerated."
        )
    if n == 0 or old.layer is None:
        return 0
    left = n
    while left > stretches[-1].tokens:
        left -= stretches.pop().tokens
    last, scratch = stretches.pop(), type(cache)(len(cache.cache))
    scratch.cache = list(last.states)
    if count := last.tokens - left:
        x = mx.concatenate(list(last.inputs), axis=1)[:, :count]
        for first in range(0, count, MARGIN):
            old.layer.run(x[:, first : first + MARGIN], scratch)
        stretches.append(Stretch(last.states, (x,), count))
    cache.cache, states = scratch.cache, tuple(scratch.cache)
    # Left pending, they would belong to this thread's stream.
    mx.async_eval(states)  # type: ignore[no-untyped-call]
    length = None if old.length is None else old.length - n
    setattr(
        cache,
        _HISTORY,
        History(states, tuple(_with_new_stretch(stretches, states)), length, old.layer),
    )
    return n
