"""Reads the rotation out of MLX's and mlx-lm's RoPE modules, without importing mlx-lm."""

from collections.abc import Callable
from typing import Any

from ..._patches import caller_of, is_from_mlx, is_method_of
from .settings import DYNAMIC_NTK

Arguments = dict[str, Any]


def _freqs(module: Any) -> Arguments:
    return {"dims": 2 * module._freqs.size, "freqs": module._freqs}


def _paired_freqs(module: Any) -> Arguments:
    return {**_freqs(module), "traditional": bool(module.traditional)}


def _mlx_rope(module: Any) -> Arguments:
    angles = {"base": module.base} if module._freqs is None else _freqs(module)
    return {
        "dims": module.dims,
        "traditional": bool(module.traditional),
        "scale": module.scale,
        **angles,
    }


# By the class that defines __call__, since a subclass with its own may compute anything.
_READERS: dict[str, Callable[[Any], Arguments]] = {
    "RoPE": _mlx_rope,
    "Llama3RoPE": _paired_freqs,
    "ProportionalRoPE": _paired_freqs,
    "YarnRoPE": lambda module: {**_paired_freqs(module), "mscale": module.mscale},
    "SuScaledRoPE": lambda module: {**_freqs(module), "mscale": module._scale},
    "DynamicNTKAlphaRoPE": _freqs,
    "DeepseekV2YarnRotaryEmbedding": lambda module: {
        **_freqs(module),
        "traditional": True,
        "mscale": module.mscale,
    },
}


def arguments_from_module(module: object) -> Arguments:
    owner = caller_of(type(module))
    known = is_from_mlx(owner)
    if known and owner.__name__ == "DynamicNTKScalingRoPE":
        raise ValueError(f"[Rotary.from_module] {DYNAMIC_NTK}.")
    if not known or owner.__name__ not in _READERS:
        raise TypeError(
            f"[Rotary.from_module] module must be one of {', '.join(_READERS)} from MLX or mlx-lm, "
            f"but got {type(module).__name__}."
        )
    if not is_method_of(owner, "__call__", owner.__call__):
        raise TypeError(
            f"[Rotary.from_module] {owner.__name__}.__call__ has been patched, so its rotation is "
            "not known; describe it with Rotary(...)."
        )
    return _READERS[owner.__name__](module)
