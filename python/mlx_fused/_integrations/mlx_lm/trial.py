"""Finds out which layers fuse, by building a few steps of the graph without evaluating them.

Whether a layer can be fused depends on what its code does between RoPE and the cache, and on the
cache that it is given. Only running it shows that.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from .hooks import Layer

# By the path of a layer: why it is not fused, or None if it is.
Obstacles = dict[str, str | None]

# The first call makes the caches, and the second may still have to grow them.
_STEPS = 3


@contextmanager
def undoing(modules: list[Any], *, only_on_failure: bool = False) -> Iterator[None]:
    """Gives the modules their classes, attributes and items back after the block."""
    saved = [(module, type(module), dict(vars(module)), dict(module)) for module in modules]
    failed = True
    try:
        yield
        failed = False
    finally:
        for module, cls, attributes, items in saved if failed or not only_on_failure else ():
            object.__setattr__(module, "__class__", cls)
            for now, before in ((vars(module), attributes), (module, items)):
                for name in dict.keys(now) - before.keys():
                    del now[name]
                dict.update(now, before)


def _usual_cache(model: Any) -> Any:
    """What the model's own package would make for it. mlx-vlm has cache classes of its own."""
    from mlx_lm.models.cache import make_prompt_cache

    package = type(model).__module__
    while package := package.rpartition(".")[0]:
        if own := getattr(sys.modules.get(f"{package}.cache"), "make_prompt_cache", None):
            return own(model)
    return make_prompt_cache(model)


def _run(model: Any, make_cache: Callable[[], Any], layers: Mapping[str, Layer]) -> Obstacles:
    modules = model.modules()
    with undoing(modules):
        for module in modules:
            vars(module)["_training"] = False  # Dropout would draw from the random state.
        cache = make_cache()
        for _ in range(_STEPS):
            statuses = {path: layer.hook() for path, layer in layers.items()}
            model(mx.zeros((1, 1), mx.int32), cache=cache)
    return {path: None if one["fused"] else one["obstacle"] for path, one in statuses.items()}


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
                obstacles |= _run(named[path], partial(_usual_cache, named[maker]), inside)
                break
            except Exception as error:  # The report names it, unless a model further in runs.
                why = f"a trial step raised {type(error).__name__}: {error}".partition("\n")[0]
                failures = dict.fromkeys(inside, why) | failures
    return failures | obstacles
