"""Fuses the attention layers of an mlx-lm model in place, with no code for any one model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from . import hooks, trial
from .snapshot import Snapshot

# caches.py repeats the bookkeeping of these releases.
_MLX_LM_SERIES = "0.32."

# A layer with this obstacle keeps its hooks, since its caller may yet bring mlx-lm's caches.
_OTHER_CACHE = "it is given no cache of a known class"


@dataclass(frozen=True)
class Report:
    """Which modules are fused, and why each of the others is not."""

    fused: list[str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        total = len(self.fused) + len(self.skipped)
        lines = [f"mlx-fused: {len(self.fused)} of {total} attention layers fused"]
        reasons = Counter(self.skipped.values())
        return "\n".join(lines + [f"  {count} skipped: {why}" for why, count in reasons.items()])


Report.__module__ = "mlx_fused._accelerate"  # The name that pickles have for it.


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


def accelerate(model: Any) -> Report:
    """Make the layers of an mlx-lm model rotate Q and K and update their caches in one launch.

    The model is changed in place, and its parameters are not. Any single call that cannot be
    fused runs as before, and so does any code that you patch. Calling this twice is harmless. If
    it raises, the model is as it was. To find out what fuses, it runs the model's code three times
    on a dummy token, and then puts the model's state back.

    Returns:
        A report that prints as a summary. ``report.fused`` lists the paths of the modules that a
        decoding step fuses, and ``report.skipped`` maps the path of each other attention module to
        the reason.
    """
    named = _modules("accelerate", model)
    version = _mlx_lm_version()
    with Snapshot() as on_failure:
        for module in named.values():
            on_failure.note(module)
        restore(model)
        layers: dict[str, hooks.Layer] = {}
        skipped: dict[str, str] = {}
        for path, module in named.items():
            try:
                if not hooks.is_attention(module):
                    continue
                if not version.startswith(_MLX_LM_SERIES):
                    needed = f"it needs mlx-lm {_MLX_LM_SERIES}x, and this is {version}"
                    raise hooks.Ineligible(needed)
                layers[path] = hooks.Layer.read(module)
            except hooks.Ineligible as reason:
                skipped[path] = str(reason)

        obstacles = trial.find_obstacles(named, layers)
        for path, layer in layers.items():
            if obstacle := obstacles[path]:
                skipped[path] = obstacle
            if obstacle in (None, _OTHER_CACHE):
                layer.hook()
        on_failure.pop_all()
    return Report([path for path in layers if path not in skipped], skipped)


def restore(model: Any) -> None:
    """Undo ``accelerate``. The model's caches stay usable."""
    for module in _modules("restore", model).values():
        hooks.unhook(module)
