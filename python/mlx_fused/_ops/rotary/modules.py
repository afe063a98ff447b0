"""Reads the rotation out of MLX's and mlx-lm's RoPE modules, and out of copies of them.

It does not import mlx-lm.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import mlx.core as mx

from ..._code import globals_of, has_threshold, instructions_of, names_in
from ..._patches import caller_of, is_from_mlx, is_method_of, is_native
from .settings import DYNAMIC_NTK

Arguments = dict[str, Any]


def _freqs(module: Any) -> Arguments:
    return {"dims": 2 * module._freqs.size, "freqs": module._freqs}


def _paired_freqs(module: Any) -> Arguments:
    return {**_freqs(module), "traditional": bool(module.traditional)}


def _mlx_rope(module: Any) -> Arguments:
    # In the oldest MLX, it cannot have frequencies.
    angles = {"base": module.base} if getattr(module, "_freqs", None) is None else _freqs(module)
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


def _only_calls_rope(module: Any, call: Any) -> bool:
    """Whether `call` has nothing but mx.fast.rope, the module's settings and the size of a head."""
    stored = vars(module) | dict(module) if isinstance(module, dict) else {}
    settings = {
        name for name, one in stored.items() if isinstance(one, int | float | mx.array | None)
    }
    steps = pairwise(one.argval for one in instructions_of(call))
    return (
        names_in(call) <= settings | {"mx", "fast", "rope", "at", "multiply", "shape"}
        and list(globals_of(call).values()) == [mx]
        and all(axis == -1 for name, axis in steps if name == "shape")
        and not has_threshold(call)
        and is_native("rope", mx.fast.rope)
    )


def _rotates_as(call: Callable[..., mx.array], arguments: Arguments) -> bool:
    options: Arguments = {"traditional": False, "base": None, "scale": 1.0} | arguments
    dims, mscale = options.pop("dims"), options.pop("mscale", 1.0)
    offset = mx.array([3, 1 << 24])  # Code that branches on the position raises on two of them.

    def agrees(size: int) -> bool:
        x = mx.sin(mx.arange(2.0 * 2 * 3 * size)).reshape(2, 2, 3, size)
        scaled = mx.concatenate([x[..., :dims] * mscale, x[..., dims:]], axis=-1)
        expected = mx.fast.rope(scaled, dims, offset=offset, **options)
        return bool(mx.allclose(call(x, offset=offset), expected, 1e-6, 1e-6))

    if not agrees(dims):
        return False
    with suppress(ValueError):  # It takes no head that is wider than its rotation.
        return agrees(dims + 2)
    return True


def _arguments_of_copy(module: Any, call: Any) -> Arguments | None:
    """For a class of another package, whatever its name. mlx-vlm and mlx-audio have such copies."""
    for read in _READERS.values() if _only_calls_rope(module, call) else ():
        with suppress(AttributeError, TypeError, ValueError), mx.stream(mx.cpu):
            if _rotates_as(call.__get__(module), arguments := read(module)):
                return arguments
    return None


def arguments_from_module(module: object) -> Arguments:
    owner = caller_of(type(module))
    known, is_own = is_from_mlx(owner), is_method_of(owner, "__call__", owner.__call__)
    if known and owner.__name__ == "DynamicNTKScalingRoPE":
        raise ValueError(f"[Rotary.from_module] {DYNAMIC_NTK}.")
    if not known and is_own and (arguments := _arguments_of_copy(module, owner.__call__)):
        return arguments
    if not known or owner.__name__ not in _READERS:
        raise TypeError(
            f"[Rotary.from_module] module must be one of {', '.join(_READERS)} from MLX or mlx-lm, "
            f"or a copy of one, but got {type(module).__name__}."
        )
    if not is_own:
        raise TypeError(
            f"[Rotary.from_module] {owner.__name__}.__call__ has been patched, so its rotation is "
            "not known; describe it with Rotary(...)."
        )
    return _READERS[owner.__name__](module)
