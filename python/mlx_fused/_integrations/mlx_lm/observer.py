"""Watches one trial step, and says what each attention layer got and why not more.

Only the report depends on this. What is fused depends on the graph alone.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import mlx.core as mx

from ..._patches import has_patched_call, original
from .paged.batches import caches_in
from .paged.cache import PagedKVCache
from .paged.model import why_not_paged

NOT_RUN = "a decoding step does not run it"


class Verdict(NamedTuple):
    """Each is the reason that a layer goes without something, or None if it has it."""

    no_fusion: str | None
    no_attention: str | None
    not_paged: str | None


def children_of(module: Any) -> list[Any]:
    import mlx.nn as nn

    return [child for child in module.values() if isinstance(child, nn.Module)]


def _ropes_of(module: Any) -> list[Any]:
    named = (x for x in children_of(module) if re.search("(?i)rope|rotary", type(x).__name__))
    return [child for child in named if not children_of(child)]


def looks_like_attention(module: Any) -> bool:
    """By its names, so that the report also has the layers that no step runs."""
    children = children_of(module)
    named = re.search("Attention|Attn|MLA", type(module).__name__) and children
    return bool(_ropes_of(module) or (named and not any(map(looks_like_attention, children))))


def not_run(module: Any, why: str = NOT_RUN) -> Verdict:
    return Verdict(why if _ropes_of(module) else "it has no RoPE module", why, why)


class Observer:
    """The extension calls the methods from `enter` to `needs_evaluated`."""

    def __init__(self, named: Mapping[str, Any], layers: Collection[str]) -> None:
        self.layers = dict.fromkeys(layers)
        self._named, self._paths = named, {id(module): path for path, module in named.items()}
        self.recurrent: set[str] = set()  # The gated delta layers.
        self._running: list[str] = []
        self.begin_step(is_first=True)

    def begin_step(self, is_first: bool) -> None:
        self._is_first = is_first
        self.launches = 0
        self.rules = Counter[str]()
        self.left_to_stock: dict[str, str] = {}  # The first reason of each rule.
        self.caches: dict[str, list[Any]] = {}  # Of each module that has run.
        self._calls: dict[str, set[str]] = defaultdict(set)
        self._reasons: dict[tuple[str, str], str | None] = {}

    def _layer(self) -> str:
        """The innermost one that is running. If none is known yet, whoever has the cache is one."""
        inward = self._running[::-1]
        with_caches = [path for path in inward if self.caches[path]]
        path = next((p for p in inward if p in self.layers), [*with_caches, *inward][0])
        self.layers[path] = None
        return path

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running.append(path := self._paths.get(id(args[0]), ""))
        self.caches[path] = caches_in([*args[1:], *kwargs.values()])

    def leave(self) -> None:
        self._running.pop()

    def called(self, rule: str, function: str) -> None:
        if rule == "gated_delta":
            self.recurrent.update([path for path in self._running if self.caches[path]][-1:])
        else:
            self._calls[self._layer()].add(function)

    def applied(self, rule: str) -> None:
        self.rules[rule] += 1
        self._reasons[self._running[-1], rule] = None

    def declined(self, rule: str, why: str | None) -> None:
        self._reasons.setdefault((self._running[-1], rule), why)
        if why and rule not in ("rope_cache", "attention"):  # Those have a reason for each layer.
            self.left_to_stock.setdefault(rule, why)

    def needs_evaluated(self, x: mx.array) -> None:
        """As a real first step would have evaluated it."""
        if self._is_first:
            mx.eval(x)

    def _no_fusion(self, path: str) -> str | None:
        ropes = _ropes_of(self._named[path])
        why = self._reasons.get((path, "rope_cache"), "")
        if why is None:
            return None
        if ropes and not original("mlx.core.fast", "rope"):
            return "mx.fast.rope is patched"
        for rope in filter(has_patched_call, ropes):
            return f"its {type(rope).__name__} is patched"
        if "rope" in self._calls[path]:
            return why or "its rotation is not one that the fused op has"
        return "it does not call mx.fast.rope" if ropes else "it has no RoPE module"

    def _not_paged(self, path: str) -> str | None:
        caches = self.caches[path]
        if any(isinstance(cache, PagedKVCache) for cache in caches):
            return None
        if not caches:
            return "it has no cache of its own"
        return why_not_paged(caches[0]) or "it makes its own cache"

    def verdict(self, path: str) -> Verdict:
        if path not in self.caches:
            return not_run(self._named[path])
        stock = "it does not call stock attention"
        if not original("mlx.core.fast", "scaled_dot_product_attention"):
            stock = "mx.fast.scaled_dot_product_attention is patched"
        no_attention = self._reasons.get((path, "attention"), stock)
        return Verdict(self._no_fusion(path), no_attention, self._not_paged(path))
