"""Finds a model's layers and what they get, by building a few steps without evaluating them."""

import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from ..._extension import ext
from . import hooks
from .observer import Observer, Verdict, children_of, looks_like_attention, not_run
from .paged.batches import raised, why_no_batches
from .paged.model import Pager
from .paged.store import Footprint
from .replay import Replayer, Status
from .snapshot import Snapshot
from .startup import Gate

# The first call makes the caches, and the second may still have to grow them.
_STEPS = 3


@dataclass
class Outcome:
    """Of one model that takes tokens and a cache."""

    verdicts: dict[str, Verdict]
    hooked: Collection[str] = ()
    recurrent: Collection[str] = ()  # The gated delta layers among those.
    paged_by: str | None = None  # The path of the module whose make_cache has to page.
    footprint: Footprint = field(default_factory=Footprint)
    not_compiled: str | None = None
    no_batches: str | None = None  # Why its sequences have to run one at a time.
    rules: Mapping[str, int] = field(default_factory=dict)
    left_to_stock: Mapping[str, str] = field(default_factory=dict)
    launches: tuple[int, int] = (0, 0)


def _contains(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _lineage(path: str) -> list[str]:
    """The path of a module, and of each one around it."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


@dataclass
class _Trial:
    """Of the model at `path`, with the caches that are usual for the one at `maker`."""

    named: Mapping[str, Any]
    path: str
    maker: str
    layers: list[str]  # Those that are known by their names.
    compiles: bool
    not_compiled: str | None = "no layer is paged"

    def _make_cache(self) -> Any:
        """As the first package on the way to a layer does. mlx-vlm has cache classes of its own."""
        from mlx_lm.models.cache import make_prompt_cache

        way = [p for p in _lineage([*self.layers, self.path][0]) if p in self.named]
        classes = (
            cls for p in way if _contains(self.maker, p) for cls in type(self.named[p]).__mro__
        )
        for package in (cls.__module__ for cls in classes):
            while package := package.rpartition(".")[0]:
                if own := getattr(sys.modules.get(f"{package}.cache"), "make_prompt_cache", None):
                    return own(self.named[self.maker])
        return make_prompt_cache(self.named[self.maker])

    def _run(
        self, hooked: Collection[str], observer: Observer, gate: Gate | None, pager: Pager | None
    ) -> str | None:
        """Without a gate, no rule applies. Returns why the model cannot take a paged batch."""

        def hook_all(owner: hooks.Owner) -> None:
            for path in hooked:
                hooks.hook(self.named[path], owner)

        model = self.named[self.path]
        with Snapshot() as snapshot:
            for module in self.named.values():
                snapshot.protect(module)
            for module in self.named.values():
                vars(module)["_training"] = False  # Dropout would draw from the random state.
            cache = snapshot.protect(self._make_cache())  # It may be one that is in use.
            cache = pager.page(cache) if pager else cache
            hook_all(hooks.Owner(gate.judge if gate else None, observer))
            outputs = []
            for number in range(_STEPS):
                observer.begin_step(is_first=number == 0)
                outputs.append(model(mx.array([[0]]), cache=cache))
            observer.launches = ext.count_launches(outputs) - ext.count_launches(outputs[:-1])
            if not pager:
                return None
            pager.measure(cache, _STEPS)
            if self.compiles and gate and pager.has_paged:
                replayer = Replayer(status := Status(), is_eager=True)
                hook_all(hooks.Owner(gate.judge, replayer=replayer))
                model(mx.array([[0]]), cache=cache)
                self.not_compiled = status.why
            hook_all(hooks.Owner())
            return why_no_batches(model, cache, pager.page(self._make_cache()))

    def outcome(self, gate: Gate, make_pager: Callable[[], Pager] | None) -> Outcome:
        inside = [p for p in self.named if _contains(self.path, p)]
        stock = Observer(self.named, self.layers)
        parents = [p for p in inside if p == self.path or children_of(self.named[p])]
        self._run(parents, stock, None, None)
        # A hook costs a step time, so the numbered blocks around the layers go without.
        around = {p for one in stock.layers for p in _lineage(one) if not re.search(r"\b\d", p)}
        hooked = self.named.keys() & {
            *around,
            *_lineage(self.path),
            *stock.layers,
            *stock.recurrent,
        }
        no_pools, outcome = gate.why_no_pools, Outcome({}, hooked, stock.recurrent)
        ours = Observer(self.named, stock.layers)
        if make_pager and not no_pools:
            try:
                outcome.no_batches = self._run(hooked, ours, gate, pager := make_pager())
                outcome.paged_by = self.maker if pager.has_paged else None
                outcome.footprint = pager.stores.footprint
            except Exception as error:  # It is tried with its own caches instead.
                no_pools = raised("a paged trial step", error)
                ours = Observer(self.named, stock.layers)
        if no_pools or not make_pager:
            self._run(hooked, ours, gate, None)
        # A layer that was found by its calls stands for any inside it whose methods it uses.
        found = stock.layers.keys() - self.layers
        verdicts = {
            path: ours.verdict(path)
            for path in stock.layers
            if path in ours.caches or not any(_contains(outer, path) for outer in found)
        }
        if no_pools:
            verdicts = {path: one._replace(not_paged=no_pools) for path, one in verdicts.items()}
        return replace(
            outcome,
            verdicts=verdicts,
            not_compiled=no_pools or outcome.no_batches or self.not_compiled,
            rules=ours.rules,
            left_to_stock=ours.left_to_stock,
            launches=(stock.launches, ours.launches),
        )


def try_models(
    named: Mapping[str, Any], gate: Gate, make_pager: Callable[[], Pager] | None, compiles: bool
) -> list[Outcome]:
    """Tries the whole model. If it does not take tokens and a cache, tries the ones inside it."""
    models = sorted(
        (p for p, m in named.items() if not p or hasattr(m, "make_cache") or hasattr(m, "layers")),
        key=len,
    )
    named_layers = [path for path, module in named.items() if looks_like_attention(module)]
    outcomes: dict[str, Outcome] = {}
    failures: dict[str, Verdict] = {}
    for path in models:
        if any(_contains(done, path) for done in outcomes):
            continue
        layers = [p for p in named_layers if _contains(path, p)]
        # A wrapper that makes caches decides which its language model gets.
        makers = [p for p in models if _contains(p, path) and hasattr(named[p], "make_cache")]
        for maker in dict.fromkeys([*makers, path]):
            try:
                outcomes[path] = _Trial(named, path, maker, layers, compiles).outcome(
                    gate, make_pager
                )
                break
            except Exception as error:  # The report names it, unless a model further in runs.
                why = raised("a trial step", error)
                failures = {p: not_run(named[p], why) for p in layers} | failures
    return [Outcome(failures), *outcomes.values()]
