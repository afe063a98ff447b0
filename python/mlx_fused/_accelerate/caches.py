"""The bookkeeping of mlx-lm's caches, around a write in place.

mlx-lm treats a cache's arrays as values, and copies, slices and trims them freely. So a write goes
in place only if it appends to the buffers that this cache's last fused write produced: rows that
no other holder of those buffers counts as filled. Any other write goes to mx.array(...) of them,
which copies a buffer if anything else refers to it, as a stock update does.
"""

import weakref
from collections.abc import Iterable
from functools import cache as memoized
from typing import Any

import mlx.core as mx

_CLAIM = "_mlx_fused_claim"


class _Claim:
    """A cache's right to append at `index`. It keeps no buffer alive."""

    __slots__ = ("index", "keys", "owner", "values")

    def __init__(self, cache: Any, index: int | None) -> None:
        self.owner = weakref.ref(cache)
        self.keys = weakref.ref(_first(cache.keys))
        self.values = weakref.ref(_first(cache.values))
        self.index = index

    def holds(self, cache: Any, index: int) -> bool:
        return (
            self.index == index
            and id(self.owner()) == id(cache)
            and self.keys() is _first(cache.keys)
            and self.values() is _first(cache.values)
        )

    def __deepcopy__(self, memo: object) -> None:
        """A deep copy shares the buffers, so both caches lose the right."""
        self.index = None

    def __reduce__(self) -> Any:
        return type(None), ()


def _first(pool: Any) -> mx.array:
    return pool if isinstance(pool, mx.array) else pool[0]


def disown(cache: Any) -> None:
    vars(cache).pop(_CLAIM, None)


class _Plain:
    """KVCache. Each of the other classes changes what it does differently."""

    def index(self, cache: Any, length: int, rows: int) -> int | None:
        return int(cache.offset)

    def advance(self, cache: Any, end: int, length: int) -> None:
        cache.offset += length

    def is_appending(self, cache: Any) -> bool:
        return True


class _Chunked(_Plain):
    def index(self, cache: Any, length: int, rows: int) -> int | None:
        return int(cache.offset - cache.start_position)


class _Quantized(_Plain):
    def index(self, cache: Any, length: int, rows: int) -> int | None:
        return int(cache.offset) if cache.bits in (4, 8) else None


class _Batch(_Plain):
    def index(self, cache: Any, length: int, rows: int) -> int | None:
        return int(cache._idx)

    def advance(self, cache: Any, end: int, length: int) -> None:
        cache.offset = cache.offset + length
        cache._idx = end


class _Rotating(_Plain):
    def index(self, cache: Any, length: int, rows: int) -> int | None:
        if length != 1 or rows > cache.max_size or cache.offset >= rows < cache.max_size:
            return None
        return int(cache.keep if cache._idx == cache.max_size else cache._idx)

    def advance(self, cache: Any, end: int, length: int) -> None:
        cache.offset += length
        cache._idx = end

    def is_appending(self, cache: Any) -> bool:
        return bool(cache.offset < cache.max_size)


class _BatchRotating(_Plain):
    def index(self, cache: Any, length: int, rows: int) -> int | None:
        if length != 1 or rows > cache.max_size or cache._offset >= rows < cache.max_size:
            return None
        return None if cache._lengths is not None else int(cache._idx % cache.max_size)

    def advance(self, cache: Any, end: int, length: int) -> None:
        cache.rotated = cache.rotated or cache._idx == cache.max_size
        if cache.rotated:
            cache.left_padding -= length
        cache._offset += length
        cache.offset = cache.offset + length
        cache._idx = end
        # Otherwise nothing would evaluate these two, and their graphs would grow.
        cache.keys = mx.depends(cache.keys, [cache.left_padding, cache.offset])

    def is_appending(self, cache: Any) -> bool:
        return not cache.rotated and cache._idx < cache.max_size


@memoized
def _kinds() -> dict[type, _Plain | None]:
    """By exact class, since a subclass may update itself in any way. None marks a container."""
    from mlx_lm.models import cache

    return {
        cache.KVCache: _Plain(),
        cache.ChunkedKVCache: _Chunked(),
        cache.QuantizedKVCache: _Quantized(),
        cache.BatchKVCache: _Batch(),
        cache.RotatingKVCache: _Rotating(),
        cache.BatchRotatingKVCache: _BatchRotating(),
        cache.CacheList: None,
    }


def _kind(cache: Any) -> _Plain:
    return _kinds()[type(cache)]  # type: ignore[return-value]


def among(arguments: Iterable[Any]) -> list[Any]:
    """The caches of known classes among a call's arguments, unless they are patched already."""
    kinds, found = _kinds(), []
    for argument in arguments:
        if type(argument) not in kinds:
            continue
        if kinds[type(argument)] is None:
            found += among(argument.caches)
        elif "update_and_fetch" not in vars(argument):
            found.append(argument)
    return found


def next_index(cache: Any, length: int) -> int | None:
    """The row for the first of `length` new tokens, or None if the cache has to be rebuilt."""
    if cache.keys is None:
        return None
    rows = _first(cache.keys).shape[2]
    index = _kind(cache).index(cache, length, rows)
    return index if index is not None and index + length <= rows else None


def _private(pool: Any) -> Any:
    if isinstance(pool, mx.array):
        return mx.array(mx.contiguous(pool))
    return tuple(map(_private, pool))


def writable_pools(cache: Any, index: int) -> tuple[Any, Any]:
    claim = vars(cache).get(_CLAIM)
    if claim is not None and claim.holds(cache, index):
        return cache.keys, cache.values
    return _private(cache.keys), _private(cache.values)


def commit(cache: Any, keys: Any, values: Any, index: int, length: int) -> None:
    """Records a fused write of `length` tokens at row `index`."""
    kind = _kind(cache)
    cache.keys, cache.values = keys, values
    kind.advance(cache, index + length, length)
    vars(cache)[_CLAIM] = _Claim(cache, index + length if kind.is_appending(cache) else None)
