"""Makes a model's make_cache give paged caches."""

import copy
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache as memoized
from functools import partial
from numbers import Real
from typing import Any

from ...._patches import is_from_mlx, is_method_of, stock_of
from . import guards, history
from .batches import is_recurrent
from .cache import PagedKVCache
from .lists import leaves_of, map_caches, splittable
from .pools import Format
from .store import Admit, Stores

# The attribute of a model that has its Pager.
PAGER = "_mlx_fused_pager"


def read_format(paged: object, kv_bits: object, kv_group_size: object) -> Format | None:
    """Checks the options of accelerate."""
    if not isinstance(paged, bool):
        raise TypeError(f"[accelerate] paged must be a bool, but got {type(paged).__name__}.")
    if not (kv_bits is None or (type(kv_bits) is int and kv_bits in (4, 8))):
        raise ValueError(f"[accelerate] kv_bits must be None, 4 or 8, but got {kv_bits!r}.")
    if type(kv_group_size) is not int or kv_group_size not in (32, 64, 128):
        raise ValueError(
            f"[accelerate] kv_group_size must be 32, 64 or 128, but got {kv_group_size!r}."
        )
    if kv_bits is None:
        if kv_group_size != 64:
            raise ValueError("[accelerate] kv_group_size needs kv_bits, but got kv_bits=None.")
        return None
    if not paged:
        raise ValueError("[accelerate] kv_bits needs paged=True, but got paged=False.")
    return Format(kv_bits, kv_group_size)


def check_memory(paged: bool, kv_memory: object) -> None:
    if kv_memory is None:
        return
    if isinstance(kv_memory, bool) or not isinstance(kv_memory, Real):
        raise TypeError(
            f"[accelerate] kv_memory must be a number of bytes, but got {type(kv_memory).__name__}."
        )
    if not 1 <= float(kv_memory) < 2**62:
        raise ValueError(f"[accelerate] kv_memory must be a positive size, but got {kv_memory}.")
    if not paged:
        raise ValueError("[accelerate] kv_memory needs paged=True, but got paged=False.")


def why_not_paged(cache: Any) -> str | None:
    from mlx_lm.models.cache import KVCache, RotatingKVCache

    cls = type(cache)
    if cls not in (KVCache, RotatingKVCache):
        package = "" if is_from_mlx(cls) else f" of {cls.__module__.partition('.')[0]}"
        return f"its cache is a {cls.__name__}{package}"
    if not is_method_of(cls, "update_and_fetch", getattr(cache.update_and_fetch, "__func__", None)):
        return "the update of its cache is patched"
    if getattr(cache, "keep", 0):
        return "its window keeps the first tokens too"
    return None if cache.empty() else "make_cache gives it a cache that is in use"


class Pager:
    """Puts paged caches, which share their pools, in the place of a model's own."""

    def __init__(
        self, format: Format | None, admit: Admit = lambda *_: None, is_lazy: bool = False
    ) -> None:
        self.format = format
        self.stores = Stores(admit, is_lazy)
        self.has_paged = False
        self.keeps_history = False  # Of the recurrent layers' caches.

    def __deepcopy__(self, memo: object) -> "Pager":
        """A copy of a model has pools and a budget of its own."""
        twin = Pager(self.format, self.stores.admit)
        footprint = self.stores.footprint
        twin.stores.footprint = replace(footprint, shapes=copy.deepcopy(footprint.shapes))
        twin.stores.budget.limit = self.stores.budget.limit
        twin.keeps_history = self.keeps_history
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds a stock model."""
        return type(None), ()

    def page(self, caches: Any) -> Any:
        guards.install()
        layers = itertools.count()
        done: dict[int, PagedKVCache] = {}  # Layers that were given one cache still share one.
        store_for = memoized(lambda window: self.stores.get(window, self.format, None))

        def paged(cache: Any) -> Any:
            layer = next(layers)
            if why_not_paged(cache):
                return history.begin(cache) if self.keeps_history else cache
            self.has_paged = True
            store = store_for(getattr(cache, "max_size", None))
            return done.setdefault(id(cache), PagedKVCache(store, layer))

        return map_caches(paged, caches)

    def measure(self, caches: Any, tokens: int) -> None:
        """Completes the footprint, from caches that have been given that many tokens."""
        leaves, footprint = leaves_of(caches), self.stores.footprint
        for cache in leaves:
            if type(cache) is PagedKVCache and not cache.empty():
                footprint.dtype = cache._store.dtype or footprint.dtype
                footprint.has_a_key_a_token &= cache._batch.sequences[0].length == tokens
        footprint.state_bytes = sum(getattr(c, "nbytes", 0) for c in leaves if is_recurrent(c))


def pagers_in(named: Mapping[str, Any]) -> dict[str, Pager]:
    return {path: vars(one)[PAGER] for path, one in named.items() if vars(one).get(PAGER)}


def _default_caches(model: Any) -> list[Any]:
    from mlx_lm.models.cache import KVCache

    return [KVCache() for _ in model.layers]


def _get_make_cache(model: Any) -> Callable[..., Any]:
    stock = getattr(stock_of(type(model)), "make_cache", None)
    own = vars(model).get("make_cache") or partial(stock or _default_caches, model)
    pager = vars(model).get(PAGER)

    def make_cache(*arguments: Any, **options: Any) -> Any:
        caches = own(*arguments, **options)
        if not pager:
            return caches
        caches = pager.page(caches)
        return splittable(caches, len(caches), model) if type(caches) is list else caches

    return make_cache


# A property, so that it also stands in front of a make_cache that is set on the model itself.
MAKE_CACHE = property(
    _get_make_cache,
    lambda model, function: vars(model).__setitem__("make_cache", function),
    lambda model: vars(model).__delitem__("make_cache"),
)
