"""Compares one small call of each kernel with stock MLX, before a model comes to rely on it."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx

from ..._backends import default_backend
from ..._extension import ext
from ..._ops import copy_blocks, paged_attention, rope_pool_fused
from .paged.store import Format

_BLOCKS, _BLOCK_SIZE, _HEADS, _SIZE = 6, 16, 2, 128
_TABLE = [4, 1, 5, 0, 2]
_KEYS = 70  # More than attention takes in one step.

# A kernel's results, and a function that gives stock MLX's on the CPU.
Comparison = tuple[list[mx.array], Callable[[], list[mx.array]]]


def _data(dtype: mx.Dtype, *shape: int) -> mx.array:
    """Scattered numbers that leave the random state alone."""
    with mx.stream(mx.cpu):
        index = mx.arange(float(math.prod(shape)))
        return mx.sin(index * (index % 97)).reshape(shape).astype(dtype)


def _pool(dtype: mx.Dtype, format: Format | None) -> Any:
    rows = _data(dtype, _BLOCKS, _BLOCK_SIZE, _HEADS, _SIZE)
    return (
        tuple(mx.quantize(rows, format.group_size, format.bits, stream=mx.cpu)) if format else rows
    )


def _rows(pool: Any, format: Format | None) -> mx.array:
    rows = format.dequantize(pool) if format else pool
    return rows.astype(mx.float32)


def _sequence(pool: Any, format: Format | None) -> mx.array:
    return _rows(pool, format)[mx.array(_TABLE)].flatten(0, 1)[None, :_KEYS].swapaxes(1, 2)


def _rope(dtype: mx.Dtype, format: Format | None) -> Comparison:
    q, k, v = _data(dtype, 3, 2, _HEADS, _SIZE)
    pools = _pool(dtype, format), _pool(dtype, format)
    q_rot, _, *pools_after = rope_pool_fused(
        q, k, v, mx.array([5, 6]), mx.array([17, 18]), *pools, rope_base=1e4
    )
    mx.eval(pools_after)
    with mx.stream(mx.cpu):
        written = [_rows(pool, format)[1, 1:3] for pool in pools_after]

    def rotated(x: mx.array) -> mx.array:
        """Written out, since the user may have patched mx.fast.rope."""
        angles = mx.array([5, 6])[:, None, None] * 1e4 ** (-mx.arange(0, _SIZE, 2) / _SIZE)
        cos, sin = mx.cos(angles), mx.sin(angles)
        first, second = mx.split(x.astype(mx.float32), 2, axis=-1)
        return mx.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)

    return [q_rot, *written], lambda: [rotated(q), rotated(k), v]


def _attention(dtype: mx.Dtype, format: Format | None) -> Comparison:
    q, pool = _data(dtype, 1, 2 * _HEADS, _SIZE), _pool(dtype, format)
    out = paged_attention(
        q, pool, pool, mx.array([_KEYS]), block_table=mx.array([_TABLE]), scale=0.1
    )

    def stock() -> list[mx.array]:
        keys = mx.repeat(_sequence(pool, format), 2, axis=1)
        scores = 0.1 * q.astype(mx.float32)[:, :, None] @ keys.swapaxes(2, 3)
        return [(mx.softmax(scores, axis=-1) @ keys)[:, :, 0]]

    return [out], stock


def _gather(dtype: mx.Dtype, format: Format | None) -> Comparison:
    pool = _pool(dtype, format)
    dense = ext.gather(pool, _SIZE, mx.array([_TABLE]), mx.array([_KEYS]), mx.array([0]), _KEYS)
    return [dense], lambda: [_sequence(pool, format)]


def _copy(dtype: mx.Dtype, format: Format | None) -> Comparison:
    (pool,) = copy_blocks([_pool(dtype, None)], mx.array([4]), mx.array([0]))
    return [pool], lambda: [_pool(dtype, None)[mx.array([4, *range(1, _BLOCKS)])]]


_COMPARISONS = {"rope": _rope, "attention": _attention, "gather": _gather, "copy_blocks": _copy}


def _fault(kernel: str, dtype: mx.Dtype, format: Format | None) -> str | None:
    try:
        results, stock = _COMPARISONS[kernel](dtype, format)
        mx.eval(results)
    except RuntimeError as error:  # As when a shader does not compile.
        return f"fails on this device ({str(error).splitlines()[0]})"
    tolerance = 0.02 + (2.0 ** (1 - format.bits) if format and kernel == "rope" else 0)
    with mx.stream(mx.cpu):
        for got, expected in zip(results, stock(), strict=True):
            if not mx.abs(got - expected).max() <= tolerance * mx.abs(expected).max():
                return "disagrees with stock MLX on this device"
    return None


def find_faults(kernels: Iterable[str], dtype: mx.Dtype, format: Format | None) -> dict[str, str]:
    """The reason to leave out each kernel that fails. It warns of them too."""
    try:
        if default_backend().name == "cpu":
            return {}
    except RuntimeError:
        pass  # There is no back end, so each call below fails and says why.
    faults = {}
    for kernel in kernels:
        if fault := _fault(kernel, dtype, format):
            faults[kernel] = f"the {kernel} kernel {fault}"
            warnings.warn(
                f"[accelerate] The {kernel} kernel {fault}, so it is left out. "
                "Please run `mlx-fused selftest`, and put its output in a bug report.",
                RuntimeWarning,
                stacklevel=3,
            )
    return faults
