"""Finds out which layers fuse, by building a few steps of the graph without evaluating them.

Whether a layer can be fused depends on what its code does between RoPE and the cache, and on the
cache that it is given. Only running it shows that.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

import mlx.core as mx

from .hooks import Layer
from .snapshot import Snapshot

# By the path of a layer: why it is not fused, or None if it is.
Obstacles = dict[str, str | None]

# The first call makes the caches, and the second may still have to grow them.
_STEPS = 3


def _cache_maker(modules: list[Any]) -> Callable[[Any], Any]:
    """That of the first module whose package has one. mlx-vlm has cache classes of its own."""
    from mlx_lm.models.cache import make_prompt_cache

    for package in (cls.__module__ for module in modules for cls in type(module).__mro__):
        while package := package.rpartition(".")[0]:
            if own := getattr(sys.modules.get(f"{package}.cache"), "make_prompt_cache", None):
                return cast(Callable[[Any], Any], own)
    return cast(Callable[[Any], Any], make_prompt_cache)


def _run(named: Mapping[str, Any], path: str, maker: str, layers: Mapping[str, Layer]) -> Obstacles:
    """Runs the model at `path` with the caches that are usual for the one at `maker`."""
    way = [p for p in named if _contains(maker, p) and _contains(p, next(iter(layers)))]
    make_cache = _cache_maker([named[p] for p in sorted(way, key=len)])
    with Snapshot() as snapshot:
        for module in named.values():
            snapshot.protect(module)
        for module in named.values():
            vars(module)["_training"] = False  # Dropout would draw from the random state.
        cache = snapshot.protect(make_cache(named[maker]))  # It may be one that is in use.
        for _ in range(_STEPS):
            statuses = {p: layer.hook() for p, layer in layers.items()}
            named[path](mx.zeros((1, 1), mx.int32), cache=cache)
    return {p: None if one["fused"] else one["obstacle"] for p, one in statuses.items()}


def _contains(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def find_obstacles(named: Mapping[str, Any], layers: Mapping[str, Layer]) -> Obstacles:
    """Tries the whole model. If it does not take tokens and a cache, tries the ones inside it."""
    models = sorted(
        (p for p, m in named.items() if not p or hasattr(m, "make_cache") or hasattr(m, "layers")),
        key=len,
    )
    obstacles: Obstacles = {}
    failures: Obstacles = {}
    for path in models:
        inside = {p: one for p, one in layers.items() if _contains(path, p) and p not in obstacles}
        # A wrapper that makes caches decides which its language model gets.
        makers = [p for p in models if _contains(p, path) and hasattr(named[p], "make_cache")]
        for maker in dict.fromkeys([*makers, path]) if inside else ():
            try:
                obstacles |= _run(named, path, maker, inside)
                break
            except Exception as error:  # The report names it, unless a model further in runs.
                why = f"a trial step raised {type(error).__name__}: {error}".partition("\n")[0]
                failures = dict.fromkeys(inside, why) | failures
    return failures | obstacles
