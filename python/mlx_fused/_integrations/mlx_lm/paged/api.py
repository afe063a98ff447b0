"""The public functions that take a paged model."""

import copy
from typing import Any

import mlx.core as mx

from . import history
from .blocks import BLOCK_SIZE
from .cache import PagedKVCache
from .lists import leaves_of, map_caches
from .model import Pager, pagers_in
from .pools import Format
from .sequences import Batch, Sequence
from .store import Store


def _pager_of(op: str, model: Any) -> Pager:
    if not hasattr(model, "named_modules"):
        raise TypeError(f"[{op}] model must be an mlx.nn.Module, but got {type(model).__name__}.")
    for pager in pagers_in(dict(model.named_modules())).values():
        return pager
    raise ValueError(f"[{op}] The model has no paged layer. Call accelerate with paged=True first.")


def cache_stats(model: Any) -> dict[str, int]:
    """How much memory a paged model's cache takes, and how much work it has saved.

    Returns:
        ``pool_bytes`` is the memory of the pools and of the recurrent states that are kept.
        ``used_bytes`` is the part that holds something, with each block counted once, and
        ``limit_bytes`` is ``kv_memory``. ``prompt_tokens`` counts the tokens that were looked up in
        a ``PrefixCache``, and ``reused_tokens`` those of them that it had.
    """
    stores = _pager_of("cache_stats", model).stores
    return stores.budget.stats() | stores.tally


def _tokens_of(dense: Any, empty: PagedKVCache) -> tuple[mx.array, mx.array]:
    """The K and V that a layer needs of a dense cache, oldest first."""
    store, layer = empty._store, empty._layer
    sides = [dense.keys, dense.values]
    if hasattr(dense, "bits"):
        sides = [Format(dense.bits, dense.group_size).dequantize(x) for x in sides]
    if hasattr(dense, "max_size"):
        sides = [dense._temporal_order(x) for x in sides]
    keys, values = (x[:, :, : dense.offset] for x in sides)
    shape = keys.shape[1], keys.shape[3], values.shape[3]
    if shape != store.shapes.get(layer, shape):
        raise ValueError(
            f"[to_paged] Cache {layer} has {shape} as its heads and the sizes of K and V, but the "
            f"model has {tuple(store.shapes[layer])}."
        )
    count = min(dense.offset, store.ledger.window or dense.offset)
    if keys.shape[2] < count or (getattr(dense, "keep", 0) and dense.offset > dense.max_size):
        raise ValueError(
            f"[to_paged] Cache {layer} has dropped keys that the model attends to. It was made "
            f"with a max_kv_size of {dense.max_size}, and has seen {dense.offset} tokens."
        )
    return keys[:, :, -count:], values[:, :, -count:]


def _filled(empty: PagedKVCache, dense: Any, starts: dict[object, Batch]) -> PagedKVCache:
    """All layers that find one batch in `starts` share their blocks."""
    keys, values = _tokens_of(dense, empty)
    rows, _, count, _ = keys.shape
    first = dense.offset - count
    start = first - first % BLOCK_SIZE
    keys, values = (mx.pad(x, [(0, 0), (0, 0), (first - start, 0), (0, 0)]) for x in (keys, values))
    store: Store = empty._store
    store = store.stores.get(store.ledger.window, store.format, keys.dtype)
    begin = Batch((Sequence(start=start, length=start, first=first),) * rows, False, None)
    begin = starts.setdefault((store, rows, dense.offset), begin)
    cache = PagedKVCache(store, empty._layer, begin)
    cache.update_and_fetch(keys, values)
    return cache


def to_paged(model: Any, caches: Any) -> list[Any]:
    """The paged caches that have the contents of dense ones, such as ``load_prompt_cache`` gives.

    They share nothing with the dense ones, and can join a batch of the model's other caches.

    Args:
        model: A model that was given to ``accelerate`` with ``paged=True``.
        caches: One sequence's caches, in the order of ``model.make_cache()``. Quantized ones are
            converted to the format of the pools. A layer that is not paged gets a copy of its own.

    Raises:
        ValueError: The caches do not fit the model, or lack keys that it attends to.
        MemoryError: They do not fit in ``kv_memory``.
    """
    from mlx_lm.models.cache import KVCache, QuantizedKVCache, RotatingKVCache, make_prompt_cache

    budget = _pager_of("to_paged", model).stores.budget
    if not isinstance(caches, list | tuple):
        raise TypeError(f"[to_paged] caches must be a list, but got {type(caches).__name__}.")
    fresh, given = make_prompt_cache(model), leaves_of(caches)
    if len(given) != len(own := leaves_of(fresh)):
        raise ValueError(f"[to_paged] The model has {len(own)} caches, but got {len(given)}.")
    length = next((one.offset for one in given if type(getattr(one, "offset", None)) is int), None)
    starts: dict[object, Batch] = {}
    done: dict[int, Any] = {}  # Layers that have one cache still share one.
    for index, (empty, dense) in enumerate(zip(own, given, strict=True)):
        is_paged = type(empty) is PagedKVCache
        if id(empty) in done:
            continue
        if is_paged and type(dense) in (KVCache, RotatingKVCache, QuantizedKVCache):
            with budget.lock:
                done[id(empty)] = _filled(empty, dense, starts) if dense.offset else empty
        elif type(dense) is type(empty) and (not is_paged or dense._place() == empty._place()):
            done[id(empty)] = twin = copy.deepcopy(dense)
            if history.of(empty):
                history.begin(twin, length)
        else:
            wanted = "a dense cache of one sequence" if is_paged else f"a {type(empty).__name__}"
            raise ValueError(
                f"[to_paged] Cache {index} must be {wanted}, but got a {type(dense).__name__}."
            )
    paged: list[Any] = map_caches(lambda empty: done[id(empty)], fresh)
    mx.eval([cache.state for cache in done.values() if type(cache) is PagedKVCache])
    return paged
