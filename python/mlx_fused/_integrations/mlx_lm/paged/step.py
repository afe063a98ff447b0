"""One call of a model with paged caches. It has their pools to itself, and is all or nothing."""

from contextlib import nullcontext
from typing import Any

import mlx.core as mx

from .batches import Batching, Call, must_part, one_at_a_time
from .cache import PagedKVCache
from .order import tick


def _saved(value: Any) -> Any:
    """An assignment to a slice points a handle at a new array, so this takes second handles."""
    if isinstance(value, mx.array):
        return value.__copy__()
    return type(value)(map(_saved, value)) if type(value) in (list, tuple) else value


def _state_of(cache: Any) -> dict[str, Any]:
    if type(cache) is PagedKVCache:
        return vars(cache).copy()
    return {name: _saved(value) for name, value in vars(cache).items()}


def run(
    call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], caches: list[Any], batching: Batching
) -> Any:
    """If the call raises, each of mlx-lm's caches that it was given is as before."""
    paged = [cache for cache in caches if type(cache) is PagedKVCache]
    if not paged and batching is Batching.STOCK:
        return call(args, kwargs)
    others = [c for c in caches if type(c) is not PagedKVCache and hasattr(type(c), "is_trimmable")]
    with paged[0]._store.lock if paged else nullcontext():
        before, began = [(cache, _state_of(cache)) for cache in paged + others], tick()
        try:
            if must_part(paged, others, batching):
                return one_at_a_time(call, args, kwargs, paged, others)
            return call(args, kwargs)
        except BaseException:
            for store in {cache._store for cache in paged}:
                store.order.undo(began)
            for cache, state in before:
                cache.__dict__ = state
            raise
