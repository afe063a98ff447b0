"""Speeds up the attention layers of an mlx-lm model in place, with no code for any one model."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from . import hooks, startup, trial
from .paged.model import Pager, pagers_in, read_format
from .paged.store import Format
from .report import Report
from .snapshot import Snapshot

__all__ = ["Report", "accelerate", "restore"]

# caches.py repeats the bookkeeping of these releases.
_MLX_LM_RELEASES = ("0.31.3", "0.32.")


def _modules(op: str, model: Any) -> dict[str, Any]:
    import mlx.nn as nn

    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an mlx.nn.Module, but got {type(model).__name__}.")
    return dict(model.named_modules()[::-1])


def _mlx_lm_version() -> str:
    try:
        import mlx_lm
    except ImportError as error:
        raise ImportError("[accelerate] This needs mlx-lm; run: pip install mlx-lm") from error
    return str(mlx_lm.__version__)


def _judge(
    named: dict[str, Any],
    paged: bool,
    format: Format | None,
    faults: dict[str, str],
    slower: dict[str, frozenset[tuple[str, str]]],
) -> tuple[dict[str, hooks.Layer], dict[str, trial.Verdict]]:
    """`faults` are by kernel, and `slower` by layer."""
    restore(named[""])
    paths = [path for path, module in named.items() if hooks.is_attention(module)]
    if not (version := _mlx_lm_version()).startswith(_MLX_LM_RELEASES):
        why = f"it needs mlx-lm {' or '.join(_MLX_LM_RELEASES)}x, and this is {version}"
        return {}, dict.fromkeys(paths, trial.Verdict(why, why, why))
    layers = {}
    for path in paths:
        layer = hooks.Layer.read(named[path])
        no_fusion = layer.no_fusion or faults.get("rope")
        layers[path] = replace(
            layer,
            no_fusion=no_fusion,
            no_attention=faults.get("attention"),
            slower=slower.get(path, frozenset()),
        )
    no_pools = next((why for kernel, why in faults.items() if kernel != "attention"), None)
    pages = paged and not no_pools
    verdicts = trial.find_verdicts(named, layers, lambda: Pager(format, True) if pages else None)
    if no_pools:
        verdicts = {path: replace(one, not_paged=no_pools) for path, one in verdicts.items()}
    return layers, {path: verdicts[path] for path in paths}


def _slower(
    verdicts: dict[str, trial.Verdict], timings: dict[startup.Use, startup.Timing]
) -> dict[str, frozenset[tuple[str, str]]]:
    lost = {use: (one.kernel, one.cache) for use, one in timings.items() if one.choice == "stock"}
    return {
        path: frozenset(lost[use] for use in verdict.uses if use in lost)
        for path, verdict in verdicts.items()
    }


def _report(
    verdicts: dict[str, trial.Verdict], paged: bool, timings: Iterable[startup.Timing]
) -> Report:
    fields: list[Any] = []
    for question in ("no_fusion", "no_attention", "not_paged")[: 2 + paged]:
        reasons = {path: why for path, one in verdicts.items() if (why := getattr(one, question))}
        fields += [path for path in verdicts if path not in reasons], reasons
    return replace(Report(*fields), tuning=list(timings))


def accelerate(
    model: Any,
    *,
    paged: bool = False,
    kv_bits: int | None = None,
    kv_group_size: int = 64,
    tune: bool = True,
) -> Report:
    """Speed up what an mlx-lm model does between its QKV projections and its output projections.

    A layer then rotates Q and K and updates its cache in one launch, and uses ``paged_attention``
    where that is faster than stock attention. The language models of mlx-vlm and mlx-audio work
    too, but are not paged.

    The model is changed in place, and its parameters are not. Any single call that cannot be
    fused runs as before, and so does any code that you patch. Calling this twice is harmless. If
    it raises, the model is as it was. To find out what fuses, it runs the model's code three times
    on a dummy token, and then puts the model's state back. On a GPU it compares each kernel with
    stock MLX at the model's own sizes, and warns and leaves it out if they disagree.

    Args:
        model: The model.
        paged: Make ``model.make_cache()`` give paged caches in the place of plain and
            sliding-window ones. A batch then has no padding, and copies of a cache share memory.
        kv_bits: 4 or 8, to quantize the pools. Needs ``paged``.
        kv_group_size: 32, 64 or 128: how many features share a scale. It must divide the head size.
        tune: On a GPU, time each kernel that stock MLX can stand in for, and leave out one that is
            clearly slower. ``False`` takes the built-in choices.

    Returns:
        A report that prints as a summary. ``fused``, ``attention`` and ``paged`` list the paths of
        the attention modules that are so. ``skipped``, ``stock_attention`` and ``not_paged`` map
        the path of each other one to the reason. ``tuning`` has the times and the choices.

    Raises:
        ValueError: An option is wrong, or ``kv_bits`` is given and no layer can be paged.
    """
    named = _modules("accelerate", model)
    format = read_format(paged, kv_bits, kv_group_size)
    if not isinstance(tune, bool):
        raise TypeError(f"[accelerate] tune must be a bool, but got {type(tune).__name__}.")
    pagers = pagers_in(named)
    with Snapshot() as on_failure:
        for module in named.values():
            on_failure.note(module)
        layers, verdicts = _judge(named, paged, format, {}, {})
        uses = list(dict.fromkeys(use for one in verdicts.values() for use in one.uses))
        faults = startup.find_faults(uses)
        timings = startup.time_uses(use for use in uses if tune and use.is_spared_by(faults))
        slower = _slower(verdicts, timings)
        if faults or any(slower.values()):
            layers, verdicts = _judge(named, paged, format, faults, slower)
        report = _report(verdicts, paged, timings.values())
        if format and not report.paged:
            why = next(iter(report.not_paged.values()), "it has no attention module")
            raise ValueError(f"[accelerate] kv_bits needs a layer that can be paged, but {why}")
        for path, layer in layers.items():
            no_fusion, no_attention = verdicts[path].no_fusion, verdicts[path].no_attention
            # These two reasons hold only for the caches that were tried.
            if no_fusion in (trial.OTHER_CACHE, trial.SLOWER):
                layer.hook()
            elif not no_fusion or no_attention in (None, trial.SLOWER):
                replace(layer, no_fusion=no_fusion).hook()
        for path in named.keys() & {one.paged_by for one in verdicts.values()}:
            # With the same options, new caches can still join those that are in use.
            keeps = path in pagers and pagers[path].format == format
            pager = pagers[path] if keeps else Pager(format)
            pager.require_format = partial(startup.require_format, uses)
            hooks.page(named[path], pager)
        on_failure.pop_all()
    return report


def restore(model: Any) -> None:
    """Undo ``accelerate``. The model's caches stay usable."""
    for module in _modules("restore", model).values():
        hooks.unhook(module)
