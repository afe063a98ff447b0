"""Test data: exact conversions, views with awkward strides among sentinels, and comparisons."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .oracle import Floats

Bits = NDArray[Any]
Shape = tuple[int, ...]
View = Callable[[Any], Any]  # The same indexing, for NumPy and for MLX.

DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}

# Mantissa bits, and the exponent of the smallest normal number.
_PRECISION = {mx.float32: (23, -126), mx.float16: (10, -14), mx.bfloat16: (7, -126)}
_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


class Mismatch(Exception):
    """A kernel's result is wrong."""


def encode(values: Any, dtype: mx.Dtype) -> Bits:
    """The bits of numbers of `dtype` that are near `values`."""
    if dtype == mx.float16:
        return np.array(values, np.float16).view(np.uint16)
    if dtype not in _PRECISION:
        return np.array(values, np.int64).astype(f"u{dtype.size}")
    bits = np.array(values, np.float32).view(np.uint32)
    return bits if dtype == mx.float32 else np.array(bits >> 16, np.uint16)


def decode(bits: Bits, dtype: mx.Dtype) -> Floats:
    if dtype == mx.bfloat16:
        bits = np.array(bits.astype(np.uint32) << 16)
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN.
        return bits.view(f"f{bits.itemsize}").astype(np.float64)


def to_mlx(bits: Bits, dtype: mx.Dtype) -> mx.array:
    if bits.size == 0:
        return mx.zeros(bits.shape, dtype)
    return mx.array(bits.flatten()).view(dtype).reshape(bits.shape)


def bits_of(x: mx.array) -> Bits:
    if x.size == 0:
        return np.zeros(x.shape, f"u{x.dtype.size}")
    return np.array(x.view(_UNSIGNED[x.dtype.size]))


def _layout(name: str, shape: Shape) -> tuple[Shape, View]:
    """The shape of an array to allocate, and the view of it that has `shape`."""
    if name in ("contiguous", "odd start") or not shape:
        return shape, lambda x: x
    *outer, last = shape
    layouts: dict[str, tuple[Shape, View]] = {
        "padded": ((*outer, last + 16), lambda x: x[..., 8 : 8 + last]),
        "oddly padded": ((*outer, last + 1), lambda x: x[..., :last]),
        "half padded": ((*outer, last + 4), lambda x: x[..., 4:]),
        "every other": ((*outer, last, 2), lambda x: x[..., 1]),
        "transposed": (shape[::-1], lambda x: x.T),
        "reversed": (shape, lambda x: x[(slice(None, None, -1),) * len(shape)]),
        "upside down": (shape, lambda x: x[::-1]),
        "outer transposed": (
            (*outer[::-1], last),
            lambda x: x.transpose(*range(len(outer))[::-1], len(outer)),
        ),
    }
    return layouts[name]


LAYOUTS = (
    "odd start",
    "padded",
    "oddly padded",
    "half padded",
    "every other",
    "transposed",
    "reversed",
    "upside down",
    "outer transposed",
)


@dataclass
class Placed:
    """An array inside a larger buffer, and what that whole buffer should hold."""

    array: mx.array
    expected: Bits  # A view of `expected_buffer`: write to it what an op should write to `array`.
    buffer: mx.array
    expected_buffer: Bits

    def check(self, name: str, after: Sequence[mx.array]) -> None:
        """Nothing but the expected bits is in the buffer, once `after` has been computed."""
        mx.eval(*after)
        check_bits(f"the buffer of {name}", bits_of(self.buffer), self.expected_buffer)


def place_together(
    parts: Sequence[Bits], dtype: mx.Dtype, shape: Shape, views: Sequence[View], margin: int = 64
) -> list[Placed]:
    """Puts each part in a view of one array of `shape`, with sentinels everywhere else."""
    size = math.prod(shape)
    host = (np.arange(size + 2 * margin) % 251 + 0x4B00).astype(f"u{dtype.size}")
    targets = [view(host[margin : margin + size].reshape(shape)) for view in views]
    for target, part in zip(targets, parts, strict=True):
        target[...] = part
    buffer = to_mlx(host, dtype)
    whole = buffer[margin : margin + size].reshape(shape)
    placed = [Placed(v(whole), t, buffer, host) for v, t in zip(views, targets, strict=True)]
    mx.eval(buffer, [one.array for one in placed])
    return placed


def place(bits: Bits, dtype: mx.Dtype, layout: str = "contiguous") -> Placed:
    if layout == "broadcast":
        first = place(bits[:1], dtype)
        first.array = mx.broadcast_to(first.array, bits.shape)
        first.expected = np.broadcast_to(first.expected, bits.shape)
        return first
    shape, view = _layout(layout if bits.size else "contiguous", bits.shape)
    return place_together([bits], dtype, shape, [view], 1 if layout == "odd start" else 64)[0]


def _report(name: str, wrong: NDArray[np.bool_], got: Any, expected: Any) -> None:
    if wrong.any():
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise Mismatch(
            f"{name} has {wrong.sum()} of {wrong.size} elements wrong; "
            f"the first, at {at}, is {got[at]} instead of {expected[at]}"
        )


def check_bits(name: str, got: NDArray[Any], expected: NDArray[Any]) -> None:
    if got.shape != expected.shape:
        raise Mismatch(f"{name} has shape {got.shape} instead of {expected.shape}")
    _report(name, np.array(got != expected), got, expected)


def check_close(name: str, got: Bits, dtype: mx.Dtype, exact: Floats, error: Floats) -> None:
    """`got` is the rounding to `dtype` of something within `error` of `exact`."""
    if got.shape != exact.shape or got.itemsize != dtype.size:
        raise Mismatch(f"{name} has shape {got.shape} instead of {exact.shape}, or a wrong dtype")
    values = decode(got, dtype)
    mantissa, lowest = _PRECISION[dtype]
    with np.errstate(invalid="ignore"):
        exponent = np.maximum(np.frexp(np.abs(exact) + error)[1] - 1, lowest)
        # GPUs may flush results below float32's normal range to zero.
        allowed = error + np.ldexp(0.5, exponent - mantissa) + 2.0**-126
        right = (np.abs(values - exact) <= allowed) | (values == exact)
    _report(name, np.array(~right & ~(np.isnan(values) & np.isnan(exact))), values, exact)


class Inputs:
    """The arrays of one call, each in a buffer of its own, and their exact values."""

    def __init__(self, layout: str) -> None:
        self._layout = layout
        self._placed: dict[str, Placed] = {}

    def bits(self, name: str, bits: Bits, dtype: mx.Dtype) -> mx.array:
        self._placed[name] = place(bits, dtype, self._layout)
        return self._placed[name].array

    def add(self, name: str, values: Any, dtype: mx.Dtype) -> tuple[mx.array, Floats]:
        bits = encode(values, dtype)
        return self.bits(name, bits, dtype), decode(bits, dtype)

    def check(self, after: Sequence[mx.array]) -> None:
        """None has changed, once `after` has been computed."""
        for name, one in self._placed.items():
            one.check(name, after)
