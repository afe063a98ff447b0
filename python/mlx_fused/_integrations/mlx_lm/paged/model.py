"""Makes a model's make_cache give paged caches."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from ...._patches import is_from_mlx, is_method_of, stock_of
from .cache import PagedKVCache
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

    def __deepcopy__(self, memo: object) -> "Pager":
        """A copy of a model has pools of its own."""
        return Pager(self.format, self.stores.admit)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds a stock model."""
        return type(None), ()

    def page(self, caches: Any) -> Any:
        return self._paged(caches, itertools.count(), {})

    def _paged(self, cache: Any, layers: Iterator[int], done: dict[int, Any]) -> Any:
        """With `done`, layers that were given one cache still share one."""
        from mlx_lm.models.cache import CacheList

        if type(cache) in (list, tuple):
            return type(cache)(self._paged(one, layers, done) for one in cache)
        if type(cache) is CacheList:
            return CacheList(*self._paged(cache.caches, layers, done))
        layer = next(layers)
        if why_not_paged(cache):
            return cache
        self.has_paged = True
        store = self.stores.get(getattr(cache, "max_size", None), self.format, None)
        return done.setdefault(id(cache), PagedKVCache(store, layer))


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
        return pager.page(caches) if pager else caches

    return make_cache


# A property, so that it also stands in front of a make_cache that is set on the model itself.
MAKE_CACHE = property(
    _get_make_cache,
    lambda model, function: vars(model).__setitem__("make_cache", function),
    lambda model: vars(model).__delitem__("make_cache"),
)
