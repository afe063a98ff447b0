"""One call of a model with paged caches. It has their pools to itself, and is all or nothing."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import mlx.core as mx

from ...._extension import ext
from . import history
from .batches import Batching, Call, must_part, one_at_a_time
from .blocks import blocks_for
from .cache import PagedKVCache
from .order import tick
from .sequences import Batch
from .store import PROMPT, Store

# Pools grow ahead for at most this many chunks of a prompt, in case the rest never comes.
_CHUNKS_AHEAD = 8


def _saved(value: Any) -> Any:
    """An assignment to a slice points a handle at a new array, so this takes second handles."""
    if isinstance(value, mx.array):
        return value.__copy__()
    return type(value)(map(_saved, value)) if type(value) in (list, tuple) else value


def _state_of(cache: Any) -> dict[str, Any]:
    if type(cache) is PagedKVCache:
        return vars(cache).copy()
    if history.of(cache):  # It knows its states by their handles.
        return {**vars(cache), "cache": list(cache.cache)}
    return {name: _saved(value) for name, value in vars(cache).items()}


def _check_owner(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, list):
            owners = {one._store.stores for one in value if type(one) is PagedKVCache}
            if len(owners) > 1:
                raise ValueError(
                    "[accelerate] A model was given the paged caches of another among its own. For "
                    "speculative decoding, join them as in make_cache() + draft.make_cache()."
                )


def _check_lengths(batches: dict[Store, Batch], others: list[Any]) -> None:
    """mlx-lm trims layer by layer, so a layer that refuses leaves the earlier ones trimmed."""
    lengths = {batch.sequences[0].length for batch in batches.values() if batch.sequences}
    lengths = {*lengths, *map(history.length_after_refusal, others)} - {0}
    if len(lengths) > 1 and next(iter(batches)).stores.footprint.has_a_key_a_token:
        raise ValueError(
            f"[accelerate] The layers' caches hold different numbers of tokens, {sorted(lengths)}, "
            f"as after a trim that only some of them took."
        )


def _make_room(batches: dict[Store, Batch], inputs: mx.array) -> None:
    """For all pools at once, so that a step that cannot fit has written to none of them.

    mlx-lm gives a long prompt in slices of one array. Pools that have to grow do so for all of it.
    """
    rows, tokens = inputs.shape[:2]
    if tokens >= PROMPT:
        chunks = min(ext.size_before_slicing(inputs) / inputs.size, _CHUNKS_AHEAD)
        for store in batches:
            if not store.ledger.window or store.budget.is_kept():
                coming = rows * blocks_for(int(chunks * tokens))
                store.expected = max(store.expected, store.ledger.allocator.used + coming)
    if any(store.is_short(rows, tokens) for store in batches):
        each = (store.wanted(batch, rows, tokens) for store, batch in batches.items())
        wanted = {shelf: count for own in each for shelf, count in own.items()}
        next(iter(batches)).budget.require(wanted, tokens >= PROMPT)


def run(
    call: Call,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    caches: list[Any],
    batching: Batching,
    replay: Callable[..., Any] | None = None,
) -> Any:
    """If the call raises, each of mlx-lm's caches that it was given is as before.

    `replay` takes the first four arguments, and stands in for the call.
    """
    paged = [cache for cache in caches if type(cache) is PagedKVCache]
    if not paged and batching is Batching.STOCK:
        return call(args, kwargs)
    others = [c for c in caches if type(c) is not PagedKVCache and hasattr(type(c), "is_trimmable")]
    with paged[0]._store.lock if paged else nullcontext():
        before, began = [(cache, _state_of(cache)) for cache in paged + others], tick()
        batches = {cache._store: cache._batch for cache in paged}
        expected = [(store, store.expected) for store in batches]
        try:
            values = [*args[1:], *kwargs.values()]
            inputs = next((x for x in values if isinstance(x, mx.array) and x.size), None)
            if len({store.stores for store in batches}) > 1:
                _check_owner(values)
            elif batches and inputs is not None and inputs.ndim == 2:
                _check_lengths(batches, others)
                _make_room(batches, inputs)
            if must_part(paged, others, batching):
                return one_at_a_time(call, args, kwargs, paged, others)
            return replay(call, args, kwargs, caches) if replay and paged else call(args, kwargs)
        except BaseException:
            for store in batches:
                store.order.undo(began)
            for cache, state in before:
                cache.__dict__ = state
            raise
        finally:
            for store, count in expected:
                store.expected = count
