"""A fused update_and_fetch for each of mlx-lm's caches.

Each does that class's own bookkeeping around ext.update_cache, which returns None when the stock
update has to run instead. They are on the path of every layer of every step, so they stay flat.
"""

from collections.abc import Callable
from functools import cache as memoized
from functools import partial
from typing import Any

import mlx.core as mx

from ..._extension import ext
from ..._patches import Original, function_of, is_method_of
from .paged.cache import PagedKVCache

# A row that tells ext.update_cache not to fuse.
_REBUILD = -1


def _stock(cache: Any, keys: mx.array, values: mx.array) -> Any:
    return type(cache).update_and_fetch(cache, keys, values)


def _append(cache: Any, keys: mx.array, values: mx.array, index: int) -> Any:
    length = keys.shape[2]
    if fetched := ext.update_cache(cache, keys, values, index, index + length, True):
        cache.offset = cache.offset + length
    return fetched


def _plain(cache: Any, keys: mx.array, values: mx.array) -> Any:
    return _append(cache, keys, values, cache.offset) or _stock(cache, keys, values)


def _chunked(cache: Any, keys: mx.array, values: mx.array) -> Any:
    index = cache.offset - cache.start_position
    return _append(cache, keys, values, index) or _stock(cache, keys, values)


def _quantized(cache: Any, keys: mx.array, values: mx.array) -> Any:
    index = cache.offset if cache.bits in (4, 8) else _REBUILD
    return _append(cache, keys, values, index) or _stock(cache, keys, values)


def _batch(cache: Any, keys: mx.array, values: mx.array) -> Any:
    if fetched := _append(cache, keys, values, cache._idx):
        cache._idx += keys.shape[2]
    return fetched or _stock(cache, keys, values)


def _takes_one_token(cache: Any, keys: mx.array, seen: int) -> bool:
    """Whether a rotating cache has a row for these keys without growing or being trimmed."""
    if keys.shape[2] != 1:
        return False
    rows = cache.keys.shape[2]
    return bool(rows == cache.max_size or seen < rows < cache.max_size)


def _rotating(cache: Any, keys: mx.array, values: mx.array) -> Any:
    seen, index = cache.offset, _REBUILD
    if _takes_one_token(cache, keys, seen):
        index = cache.keep if cache._idx == cache.max_size else cache._idx
    if fetched := ext.update_cache(cache, keys, values, index, seen + 1, seen < cache.max_size):
        cache.offset, cache._idx = seen + 1, index + 1
    return fetched or _stock(cache, keys, values)


def _batch_rotating(cache: Any, keys: mx.array, values: mx.array) -> Any:
    seen, index = cache._offset, _REBUILD
    if cache._lengths is None and _takes_one_token(cache, keys, seen):
        index = cache._idx % cache.max_size
    rotated = cache.rotated or cache._idx == cache.max_size
    fetched = ext.update_cache(cache, keys, values, index, seen + 1, not rotated)
    if not fetched:
        return _stock(cache, keys, values)
    cache.rotated, cache._offset, cache._idx = rotated, seen + 1, index + 1
    cache.offset = cache.offset + 1
    if rotated:
        cache.left_padding -= 1
    # Otherwise nothing might evaluate these two, and their graphs would grow.
    return mx.depends(fetched[0], [cache.left_padding, cache.offset]), fetched[1]


@memoized
def classes() -> list[tuple[type, Callable[..., Any] | bool | None, list[Original]]]:
    """Each class, its fused update, and the functions that this stands in for.

    A cache has to be of exactly that class, since a subclass may update itself in any way.
    """
    from mlx_lm.models import cache

    def methods(cls: type, *more: str) -> list[Original]:
        names = ("update_and_fetch", "keys_and_values", *more)
        return [(None, name, partial(is_method_of, cls, name)) for name in names]

    rotating, batch_rotating = cache.RotatingKVCache, cache.BatchRotatingKVCache
    quantize = function_of(mx, "quantize")
    return [
        (cache.KVCache, _plain, methods(cache.KVCache)),
        (cache.ChunkedKVCache, _chunked, methods(cache.ChunkedKVCache)),
        (cache.QuantizedKVCache, _quantized, [*methods(cache.QuantizedKVCache), quantize]),
        (cache.BatchKVCache, _batch, methods(cache.BatchKVCache)),
        (rotating, _rotating, methods(rotating, "_update_in_place")),
        (batch_rotating, _batch_rotating, methods(batch_rotating, "_update_in_place")),
        (PagedKVCache, True, []),  # Its own update is fused.
        (cache.CacheList, None, []),  # A container of caches.
    ]
