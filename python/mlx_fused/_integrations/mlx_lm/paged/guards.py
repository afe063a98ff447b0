"""Wraps the methods of mlx-lm's own classes that would mistake a paged cache for a dense one."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from . import history
from .cache import MAY_TRIM_FAR, MIXED, PagedKVCache


def _refusing_paged(join: Callable[..., Any]) -> Callable[..., Any]:
    """It would copy a paged cache's keys, and the batch would go on as a stock one."""

    @wraps(join)
    def guarded(own: Any, *args: Any, **kwargs: Any) -> Any:
        for others in (*args, *kwargs.values()):
            if PagedKVCache in map(type, others if isinstance(others, list | tuple) else [others]):
                raise ValueError(f"[accelerate] {MIXED}. Use to_paged or to_dense.")
        return join(own, *args, **kwargs)

    return guarded


def _trimming_far(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        token = MAY_TRIM_FAR.set(True)
        try:
            return method(*args, **kwargs)
        finally:
            MAY_TRIM_FAR.reset(token)

    return guarded


def _with_history(cls: Any) -> None:
    """A recurrent layer's cache can be trimmed if it keeps a history, though not far."""
    is_trimmable, nbytes = cls.is_trimmable, cls.nbytes.fget

    def trim(own: Any) -> Callable[[int], int]:
        if not history.of(own):
            raise AttributeError("trim")
        return partial(history.trim, own)

    cls.trim = property(trim)
    cls.is_trimmable = lambda own: not MAY_TRIM_FAR.get() if history.of(own) else is_trimmable(own)
    cls.nbytes = property(lambda own: nbytes(own) + history.nbytes(own))


@cache
def install() -> None:
    """They stay, since paged caches outlast `restore`. No other cache notices them."""
    from mlx_lm.models.cache import ArraysCache, BatchKVCache, BatchRotatingKVCache, LRUPromptCache

    for cls in (BatchKVCache, BatchRotatingKVCache):
        cls.merge = classmethod(_refusing_paged(cls.merge.__func__))
        cls.extend = _refusing_paged(cls.extend)
    _with_history(ArraysCache)
    for name in ("fetch_nearest_cache", "insert_cache"):
        setattr(LRUPromptCache, name, _trimming_far(getattr(LRUPromptCache, name)))
