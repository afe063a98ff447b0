"""A fused update_and_fetch for each of mlx-lm's caches, and for those that behave as they do.

Each does that class's own bookkeeping around ext.update_cache, which returns None when the stock
update has to run instead. They are on the path of every layer of every step, so they stay flat.
"""

import operator
from collections.abc import Callable, Iterable
from functools import cache as memoized
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from ..._extension import ext
from ..._patches import Original, function_of, is_method_of
from . import lookalikes
from .paged.cache import PagedKVCache

# A row that tells ext.update_cache not to fuse.
_REBUILD = -1

# How a batch moves its offsets on: with + in mlx-lm 0.32, and with += before.
_Add = Callable[[mx.array, int], mx.array]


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


def _batch(add: _Add, cache: Any, keys: mx.array, values: mx.array) -> Any:
    index, length = cache._idx, keys.shape[2]
    if fetched := ext.update_cache(cache, keys, values, index, index + length, True):
        cache.offset, cache._idx = add(cache.offset, length), index + length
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


def _batch_rotating(add: _Add, cache: Any, keys: mx.array, values: mx.array) -> Any:
    seen, index = cache._offset, _REBUILD
    if cache._lengths is None and _takes_one_token(cache, keys, seen):
        index = cache._idx % cache.max_size
    rotated = cache.rotated or cache._idx == cache.max_size
    fetched = ext.update_cache(cache, keys, values, index, seen + 1, not rotated)
    if not fetched:
        return _stock(cache, keys, values)
    cache.rotated, cache._offset, cache._idx = rotated, seen + 1, index + 1
    cache.offset = add(cache.offset, 1)
    if rotated:
        cache.left_padding -= 1
    # Otherwise nothing might evaluate these two, and their graphs would grow.
    return mx.depends(fetched[0], [cache.left_padding, cache.offset]), fetched[1]


_UPDATES: dict[str, Callable[..., Any]] = {
    "KVCache": _plain,
    "ChunkedKVCache": _chunked,
    "QuantizedKVCache": _quantized,
    "BatchKVCache": _batch,
    "RotatingKVCache": _rotating,
    "BatchRotatingKVCache": _batch_rotating,
}


class Known(NamedTuple):
    """A cache has to be of exactly this class, since a subclass may update itself in any way."""

    cls: type
    update: Callable[..., Any] | bool | None  # True if its own is fused, and None for a container.
    originals: tuple[Original, ...] = ()  # The functions that the update stands in for.
    kind: str = ""  # The name of the class of mlx-lm's that it behaves as.


def _known(cls: type, model: type, originals: Iterable[Original], in_place: bool) -> Known:
    update = _UPDATES[model.__name__]
    if update in (_batch, _batch_rotating):
        update = partial(update, operator.iadd if in_place else operator.add)
    if update is _quantized:
        originals = *originals, function_of(mx, "quantize")
    return Known(cls, update, tuple(originals), model.__name__)


@memoized
def _of_mlx_lm() -> tuple[Known, ...]:
    import mlx_lm
    from mlx_lm.models import cache

    in_place = mlx_lm.__version__.startswith("0.31.")

    def known(cls: type) -> Known:
        names = ["update_and_fetch"]
        names += ["keys_and_values"] if hasattr(cls, "keys_and_values") else []
        names += ["_update_in_place"] if "Rotating" in cls.__name__ else []
        methods = [(None, name, partial(is_method_of, cls, name)) for name in names]
        return _known(cls, cls, methods, in_place)

    own = [known(getattr(cache, name)) for name in _UPDATES]
    return *own, Known(PagedKVCache, True), Known(cache.CacheList, None)


_LOOKALIKES: dict[type, Known] = {}


def _is_unpatched(known: Known) -> bool:
    return all(check(getattr(owner or known.cls, name)) for owner, name, check in known.originals)


def learn(classes: Iterable[type]) -> None:
    """Finds the caches of these classes' packages that behave as one of mlx-lm's."""
    models = [known.cls for known in _of_mlx_lm() if known.kind and _is_unpatched(known)]
    for cls in lookalikes.candidates(classes):
        if cls in _LOOKALIKES and _is_unpatched(_LOOKALIKES[cls]):
            continue
        if not any("update_and_fetch" in vars(one) for one in cls.__mro__):
            if lookalikes.is_list_of_caches(cls):
                _LOOKALIKES[cls] = Known(cls, None)
        elif model := next((one for one in models if lookalikes.behaves_as(cls, one)), None):
            functions = lookalikes.functions_of(cls).items()
            originals = [(*place, partial(operator.is_, one)) for place, one in functions]
            _LOOKALIKES[cls] = _known(cls, model, originals, lookalikes.adds_in_place(cls, model))


def classes() -> tuple[Known, ...]:
    return *_of_mlx_lm(), *_LOOKALIKES.values()


def kind_of(cache: object) -> str:
    return next((known.kind for known in classes() if known.cls is type(cache)), "")
