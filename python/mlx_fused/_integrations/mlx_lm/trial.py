"""Finds out what each layer can use, by building a few steps of the graph without evaluating them.

Whether a layer can be fused depends on what its code does between RoPE and the cache, and on the
cache that it is given. Only running it shows that.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import mlx.core as mx
from mlx.utils import tree_flatten

from . import caches, startup
from .hooks import NOT_RUN, Layer
from .paged.cache import PagedKVCache
from .paged.model import Pager, why_not_paged
from .snapshot import Snapshot
from .startup.use import Storage, Use

# The first call makes the caches, and the second may still have to grow them.
_STEPS = 3

# A layer with this obstacle keeps its hooks, since its caller may yet bring mlx-lm's caches.
OTHER_CACHE = "it is given no cache of a known class"

# The extension gives this reason where the tuning has left a kernel out.
SLOWER = "stock MLX is faster on this device"


@dataclass(frozen=True)
class Verdict:
    """Each is the reason that a layer goes without something, or None if it has it."""

    no_fusion: str | None
    no_attention: str | None
    not_paged: str | None
    paged_by: str | None = None  # The path of the model whose make_cache has to page.
    uses: tuple[Use, ...] = ()


@dataclass
class _Notes:
    """What the hook of one layer notes in one step."""

    pools: Storage | None
    attention: str | None = NOT_RUN
    caches: list[Any] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)

    def note_use(self, kind: str, is_paged: bool, *parts: Any) -> None:
        # A layer without a cache may read the pools of another.
        pools = self.pools if is_paged or not self.caches else None
        self.uses += [use for read in startup.READERS[kind] for use in read(pools, *parts)]

    def note_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_patched: bool) -> None:
        self.attention = "it does not call stock attention"
        if is_patched:
            self.attention = "mx.fast.scaled_dot_product_attention is patched"
        for one in (*args[1:], *kwargs.values()):
            held = one.caches if hasattr(type(one), "state") and hasattr(one, "caches") else [one]
            self.caches += [cache for cache in held if hasattr(type(cache), "is_trimmable")]

    def why_not_paged(self) -> str | None:
        if any(isinstance(cache, PagedKVCache) for cache in self.caches):
            return None
        if self.attention == NOT_RUN:
            return NOT_RUN
        reasons = [why_not_paged(cache) or "it makes its own cache" for cache in self.caches]
        return reasons[0] if reasons else "it has no cache of its own"

    def why_stock_attention(self) -> str | None:
        # These two are never quantized, and have no padded batch whose mask we know.
        kinds = set(map(caches.kind_of, self.caches)) & {"ChunkedKVCache", "RotatingKVCache"}
        if kinds and not self.attention and startup.is_needed():
            return f"on a GPU, a {kinds.pop()} is left to stock attention"
        return self.attention


def _cache_maker(modules: list[Any]) -> Callable[[Any], Any]:
    """That of the first module whose package has one. mlx-vlm has cache classes of its own."""
    from mlx_lm.models.cache import make_prompt_cache

    for package in (cls.__module__ for module in modules for cls in type(module).__mro__):
        while package := package.rpartition(".")[0]:
            if own := getattr(sys.modules.get(f"{package}.cache"), "make_prompt_cache", None):
                return cast(Callable[[Any], Any], own)
    return cast(Callable[[Any], Any], make_prompt_cache)


def _run(
    named: Mapping[str, Any],
    path: str,
    maker: str,
    layers: Mapping[str, Layer],
    pager: Pager | None,
    convert: Callable[[Any], Any] = lambda cache: cache,
) -> dict[str, Verdict]:
    """Runs the model at `path` with the caches that are usual for the one at `maker`."""
    pools = Storage(True, pager.format) if pager else None
    way = [p for p in named if _contains(maker, p) and _contains(p, next(iter(layers)))]
    make_cache = _cache_maker([named[p] for p in sorted(way, key=len)])
    with Snapshot() as snapshot:
        for module in named.values():
            snapshot.protect(module)
        for module in named.values():
            vars(module)["_training"] = False  # Dropout would draw from the random state.
        cache = snapshot.protect(make_cache(named[maker]))  # It may be one that is in use.
        made: Any = tree_flatten(cache)
        caches.learn(map(type, [*named.values(), *(one for _, one in made)]))
        cache = pager.page(cache) if pager else convert(cache)
        for _ in range(_STEPS):
            statuses = {p: layer.hook() for p, layer in layers.items()}
            for status in statuses.values():
                status["trial"] = _Notes(pools)
            named[path](mx.zeros((1, 1), mx.int32), cache=cache)
    of_pools = _Notes(pools)
    for store in pager.stores.values() if pager else ():
        for geometry in store.geometries():
            of_pools.note_use("pools", True, *geometry)
    return {
        p: Verdict(
            layers[p].no_fusion or (None if status["fused"] else status["obstacle"]),
            layers[p].no_attention or status["trial"].why_stock_attention(),
            status["trial"].why_not_paged(),
            maker if pager and not status["trial"].why_not_paged() else None,
            (*status["trial"].uses, *of_pools.uses),
        )
        for p, status in statuses.items()
    }


def _raised(step: str, error: Exception) -> str:
    return f"{step} raised {type(error).__name__}: {error}".partition("\n")[0]


def _run_paged(
    named: Mapping[str, Any],
    path: str,
    maker: str,
    layers: Mapping[str, Layer],
    pager: Pager | None,
) -> dict[str, Verdict]:
    """A model that cannot take paged caches is tried with its own."""
    try:
        return _run(named, path, maker, layers, pager)
    except Exception as error:
        if pager is None:
            raise
        why = _raised("a paged trial step", error)
    verdicts = _run(named, path, maker, layers, None)
    return {p: replace(verdict, not_paged=why) for p, verdict in verdicts.items()}


def _as_mlx_lms(cache: Any) -> Any:
    from mlx_lm.models.cache import KVCache

    def is_unknown(one: Any) -> bool:
        return hasattr(one, "update_and_fetch") and not caches.kind_of(one)

    return [KVCache() if is_unknown(one) else one for one in cache]


def _try(
    named: Mapping[str, Any],
    path: str,
    maker: str,
    layers: Mapping[str, Layer],
    pager: Pager | None,
) -> dict[str, Verdict]:
    """Adds the uses that a layer would have, if its caller brought mlx-lm's caches."""
    verdicts = _run_paged(named, path, maker, layers, pager)
    if not startup.is_needed() or all(one.no_fusion != OTHER_CACHE for one in verdicts.values()):
        return verdicts
    try:
        others = _run(named, path, maker, layers, None, _as_mlx_lms)
    except Exception:  # The model cannot take them, so it has no further use.
        return verdicts
    return {p: replace(one, uses=one.uses + others[p].uses) for p, one in verdicts.items()}


def _contains(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def find_verdicts(
    named: Mapping[str, Any], layers: Mapping[str, Layer], make_pager: Callable[[], Pager | None]
) -> dict[str, Verdict]:
    """Tries the whole model. If it does not take tokens and a cache, tries the ones inside it."""
    models = sorted(
        (p for p, m in named.items() if not p or hasattr(m, "make_cache") or hasattr(m, "layers")),
        key=len,
    )
    verdicts: dict[str, Verdict] = {}
    failures: dict[str, Verdict] = {}
    for path in models:
        inside = {p: one for p, one in layers.items() if _contains(path, p) and p not in verdicts}
        # A wrapper that makes caches decides which its language model gets.
        makers = [p for p in models if _contains(p, path) and hasattr(named[p], "make_cache")]
        for maker in dict.fromkeys([*makers, path]) if inside else ():
            try:
                verdicts |= _try(named, path, maker, inside, make_pager())
                break
            except Exception as error:  # The report names it, unless a model further in runs.
                why = _raised("a trial step", error)
                failed = {p: Verdict(one.no_fusion or why, why, why) for p, one in inside.items()}
                failures = failed | failures
    return failures | verdicts
