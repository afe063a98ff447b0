"""Fuses the attention layers of an mlx-lm model in place, with no code for any one model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from . import hooks

# caches.py repeats the bookkeeping of these releases.
_MLX_LM_SERIES = "0.32."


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


def _modules(op: str, model: Any) -> list[tuple[str, Any]]:
    import mlx.nn as nn

    if not isinstance(model, nn.Module):
        raise TypeError(f"[{op}] model must be an mlx.nn.Module, but got {type(model).__name__}.")
    return model.named_modules()[::-1]  # type: ignore[no-any-return]


def _mlx_lm_version() -> str:
    try:
        import mlx_lm
    except ImportError as error:
        raise ImportError("[accelerate] This needs mlx-lm; run: pip install mlx-lm") from error
    return str(mlx_lm.__version__)


def _dry_run(model: Any, modules: list[Any]) -> bool:
    """Builds, but does not evaluate, a prompt and a decoding step. False if the model refuses."""
    from mlx_lm.models.cache import make_prompt_cache

    # Dropout would draw from the random state.
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module._training = False
        cache = make_prompt_cache(model)
        for _ in range(3):
            model(mx.zeros((1, 1), mx.int32), cache=cache)
    except Exception:  # It is not called as a language model is, which is no fault.
        return False
    finally:
        for module in training:
            module._training = True
    return True


def accelerate(model: Any) -> Report:
    """Make the layers of an mlx-lm model rotate Q and K and update their caches in one launch.

    The model is changed in place, and its parameters are not. Any single call that cannot be
    fused runs as before. Calling this twice is harmless.

    Returns:
        A report that prints as a summary. ``report.fused`` lists the paths of the eligible
        modules, and ``report.skipped`` maps the path of each other attention module to the reason.
    """
    named = _modules("accelerate", model)
    version = _mlx_lm_version()
    restore(model)
    layers: dict[str, hooks.Layer] = {}
    skipped: dict[str, str] = {}
    for path, module in named:
        try:
            if not hooks.is_attention(module):
                continue
            if not version.startswith(_MLX_LM_SERIES):
                raise hooks.Ineligible(f"it needs mlx-lm {_MLX_LM_SERIES}x, and this is {version}")
            layers[path] = hooks.hook(module)
        except hooks.Ineligible as reason:
            skipped[path] = str(reason)

    # Whether a layer can be fused depends on what its code does between RoPE and the cache.
    if layers and _dry_run(model, [module for _, module in named]):
        idle = {
            path: one.status["obstacle"] for path, one in layers.items() if not one.status["fused"]
        }
        skipped |= idle
        layers = {path: layer for path, layer in layers.items() if path not in idle}
        needed = {id(module) for layer in layers.values() for module in layer.modules}
        for _, module in named:
            if id(module) not in needed:
                hooks.unhook(module)
    return Report(list(layers), skipped)


def restore(model: Any) -> None:
    """Undo ``accelerate``. The model's caches stay usable."""
    for _, module in _modules("restore", model):
        hooks.unhook(module)
