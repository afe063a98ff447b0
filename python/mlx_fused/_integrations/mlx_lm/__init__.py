"""Speeds up the layers of an mlx-lm model in place, with no code for any one model."""

from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import Any

from ..._extension import ext
from . import hooks
from .paged.api import cache_stats, to_paged
from .paged.batches import Batching
from .paged.budget import Budget, weight_bytes
from .paged.model import Pager, check_memory, pagers_in, read_format
from .paged.prefixes import PrefixCache
from .replay import Replayer, Status
from .report import Launches, Report
from .snapshot import Snapshot
from .startup import Gate
from .trial import Outcome, try_models

__all__ = ["PrefixCache", "Report", "accelerate", "cache_stats", "restore", "to_paged"]


def _modules(op: str, model: Any) -> dict[str, Any]:
    import mlx.nn as nn

    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an mlx.nn.Module, but got {type(model).__name__}.")
    return dict(model.named_modules()[::-1])


def _searched(named: dict[str, Any], outcome: Outcome) -> int:
    """A search of the whole graph costs a step time, so it needs a match in the trial."""
    rules = {name for name, count in outcome.rules.items() if count}
    # This rule keeps results right, so it cannot wait for weights that are quantized later.
    if any(cls.__name__ == "MultiLinear" for one in named.values() for cls in type(one).__mro__):
        rules.add("head_products")
    return sum(1 << i for i, name in enumerate(ext.rules()) if name in rules)


def _report(named: dict[str, Any], outcomes: list[Outcome], paged: bool, gate: Gate) -> Report:
    found = {path: verdict for one in outcomes for path, verdict in one.verdicts.items()}
    verdicts = {path: found[path] for path in named if path in found}
    fields: list[Any] = []
    for question in ("no_fusion", "no_attention", "not_paged")[: 2 + paged]:
        reasons = {path: why for path, one in verdicts.items() if (why := getattr(one, question))}
        fields += [path for path in verdicts if path not in reasons], reasons
    return replace(
        Report(*fields),
        rules={name: sum(one.rules.get(name, 0) for one in outcomes) for name in ext.rules()},
        left_to_stock={name: why for one in outcomes for name, why in one.left_to_stock.items()},
        launches=Launches(*(sum(one.launches[side] for one in outcomes) for side in (0, 1))),
        no_batches=next(filter(None, (one.no_batches for one in outcomes)), None),
        tuning=gate.timings,
    )


def _status(outcomes: list[Outcome]) -> Status:
    reasons = [one.not_compiled for one in outcomes if one.hooked] or ["no trial step runs"]
    return Status(why=next(filter(None, reasons), None))


def accelerate(
    model: Any,
    *,
    paged: bool = False,
    kv_bits: int | None = None,
    kv_group_size: int = 64,
    kv_memory: int | None = None,
    compile: bool = False,
    tune: bool = True,
) -> Report:
    """Speed up an mlx-lm model's attention, its experts and its gated delta layers.

    The model's own code still runs, and rules then put our ops in the place of parts of the graph
    that it has built. So a layer rotates Q and K and updates its cache in one launch, and uses
    ``paged_attention`` where that is faster than stock attention. In a decoding or verifying step,
    a router is one launch, the experts two, and a gated delta layer one between its projections.
    The rules need no known class: the models of mlx-vlm and mlx-audio work too, and so does your
    own, but they are not paged.

    The model is changed in place, and its parameters are not. Calling this twice is harmless. If
    it raises, the model is as it was. For its report, it runs the model's code several times on a
    dummy token, and then puts the model's state back. On a GPU it compares each kernel with stock
    MLX at the model's own sizes, and warns and leaves it out if they disagree.

    Args:
        model: The model.
        paged: Make ``model.make_cache()`` give paged caches in the place of plain and
            sliding-window ones. A batch then has no padding, and copies of a cache share memory.
            Gated delta layers can then give their last tokens back, as drafting needs.
        kv_bits: 4 or 8, to quantize the pools. With 4, the newest 64 tokens of each sequence are
            also kept unquantized. Needs ``paged``.
        kv_group_size: 32, 64 or 128: how many features share a scale. It must divide the head size.
        kv_memory: The most bytes that the pools and kept recurrent states may take, while they grow
            too. Needs ``paged``. The default leaves room on the device for the weights and for a
            prompt's work. A step that cannot fit raises a ``MemoryError`` and writes nothing.
        compile: Keep the graph of a decoding or verifying step, and replay it. Needs ``paged``. As
            under ``mx.compile``, the model's Python then runs only when a step is traced.
        tune: On a GPU, time each kernel that stock MLX can stand in for, and leave out one that is
            clearly slower. ``False`` takes the built-in choices.

    Returns:
        A report that prints as a summary. ``fused``, ``attention`` and ``paged`` list the paths of
        the attention modules that are so. ``skipped``, ``stock_attention`` and ``not_paged`` map
        the path of each other one to the reason. ``rules`` says how often each rule applies in a
        decoding step, and ``left_to_stock`` why one of the other rules passed a layer over.
        ``launches`` counts that step's kernels without and with us, and ``tuning`` has the times
        and the choices. ``not_compiled`` says why a step could not be replayed.

    Raises:
        ValueError: An option is wrong, or ``kv_bits`` or ``kv_memory`` is given and no layer can
            be paged.
    """
    named = _modules("accelerate", model)
    format = read_format(paged, kv_bits, kv_group_size)
    check_memory(paged, kv_memory)
    for name, flag in (("compile", compile), ("tune", tune)):
        if not isinstance(flag, bool):
            raise TypeError(f"[accelerate] {name} must be a bool, but got {type(flag).__name__}.")
    if compile and not paged:
        raise ValueError("[accelerate] compile needs paged=True, but got paged=False.")
    if not find_spec("mlx_lm"):
        raise ImportError("[accelerate] This needs mlx-lm; run: pip install mlx-lm")
    pagers, gate = pagers_in(named), Gate()
    make_pager = (lambda: Pager(format, gate.require_pools, is_lazy=True)) if paged else None
    with Snapshot() as on_failure:
        for module in named.values():
            on_failure.note(module)
        restore(model)
        outcomes = try_models(named, gate, make_pager, compile)
        if gate.check_and_time(tune):
            outcomes = try_models(named, gate, make_pager, compile)
        report = replace(
            _report(named, outcomes, paged, gate), replay=_status(outcomes) if compile else None
        )
        if (format or kv_memory) and not report.paged:
            name = "kv_bits" if format else "kv_memory"
            why = next(iter(report.not_paged.values()), "it has no attention module")
            raise ValueError(f"[accelerate] {name} needs a layer that can be paged, but {why}")
        for outcome in outcomes:
            batching = Batching.ONE_AT_A_TIME if outcome.no_batches else Batching.UNPADDED
            searched = _searched(named, outcome)
            # A trace shows the model its positions as a batch does, in an array.
            replayer = Replayer(report.replay) if report.replay and not outcome.no_batches else None
            owner = hooks.Owner(
                cache(gate.judge), None, batching if paged else Batching.STOCK, searched, replayer
            )
            for path in outcome.hooked:
                hooks.hook(named[path], owner, paged and path in outcome.recurrent)
        budget = next((one.stores.budget for one in pagers.values()), Budget())
        for outcome in outcomes:
            if (maker := outcome.paged_by) is not None:
                # With the same options, new caches can still join those that are in use.
                keeps = maker in pagers and pagers[maker].format == format
                stores = (pager := pagers[maker] if keeps else Pager(format)).stores
                stores.admit, stores.footprint = gate.require_pools, outcome.footprint
                stores.budget, pager.keeps_history = budget, bool(outcome.recurrent)
                hooks.page(named[maker], pager)
        if report.paged:
            budget.set_limit(kv_memory and int(kv_memory), weight_bytes(model))
        on_failure.pop_all()
    return report


def restore(model: Any) -> None:
    """Undo ``accelerate``. The model's caches stay usable."""
    for module in _modules("restore", model).values():
        hooks.unhook(module)
