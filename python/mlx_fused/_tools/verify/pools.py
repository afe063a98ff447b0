"""Pools among sentinels, and the check of what was written to them."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..._ops.types import Pool
from . import oracle
from .arrays import (
    Bits,
    Mismatch,
    Placed,
    bits_of,
    check_bits,
    decode,
    encode,
    place,
    place_together,
    to_mlx,
)
from .oracle import Floats, Ints

Format = tuple[int, int]  # Bits and group size.
FORMATS = [(bits, group) for bits in (4, 8) for group in (32, 64, 128)]


def _check_quantized(
    name: str, stored: list[Bits], rows: Bits, dtype: mx.Dtype, format: Format
) -> None:
    """Each group is as near to `rows` as mx.quantize gets it."""
    bits, group_size = format
    stock = mx.quantize(to_mlx(rows, dtype), group_size=group_size, bits=bits, stream=mx.cpu)

    def error(words: Bits, scales: Bits, biases: Bits) -> Floats:
        values = oracle.dequantize(
            words.astype(np.int64), decode(scales, dtype), decode(biases, dtype), rows.shape[-1]
        )
        errors: Floats = np.abs(values - decode(rows, dtype)).reshape(*scales.shape, -1).max(-1)
        return errors

    ours, theirs = error(*stored), error(*map(bits_of, stock))
    if not (ours <= theirs * 1.001).all():
        raise Mismatch(f"{name} is up to {np.max(ours - theirs)} further off than mx.quantize")


@dataclass
class CheckedPool:
    """A pool among sentinels: one array, or the three of a quantized format."""

    parts: list[Placed]
    layout: str
    format: Format | None

    @property
    def argument(self) -> Pool:
        return tuple(part.array for part in self.parts) if self.format else self.parts[0].array

    def _rows(self, slots: Ints) -> tuple[Ints | slice, ...]:
        shape = self.parts[0].expected.shape
        if len(shape) == 3:
            return (slots,)
        block, offset = np.divmod(slots, max(shape[2 if self.layout == "HND" else 1], 1))
        return (block, slice(None), offset) if self.layout == "HND" else (block, offset)

    def expect(self, name: str, returned: Pool, slots: Ints, rows: Bits, dtype: mx.Dtype) -> None:
        """`returned` has `rows` at `slots`, and is as before everywhere else."""
        if isinstance(returned, tuple) != bool(self.format):
            raise Mismatch(f"{name} came back as a {type(returned).__name__}")
        got = [bits_of(x) for x in ([returned] if isinstance(returned, mx.array) else returned)]
        shape = self.parts[0].expected.shape
        capacity = int(np.prod(shape[:-1])) // max(rows.shape[1], 1)
        inside = (slots >= 0) & (slots < capacity)
        unique, first, counts = np.unique(slots[inside], return_index=True, return_counts=True)
        alone, rows = self._rows(unique[counts == 1]), rows[inside][first[counts == 1]]
        if not self.format:
            check_bits(f"the new rows of {name}", got[0][alone], rows)
        elif rows.size:
            _check_quantized(name, [bits[alone] for bits in got], rows, dtype, self.format)
        # A slot that several tokens share may hold anything.
        for part, bits in zip(self.parts, got, strict=True):
            part.expected[self._rows(unique)] = bits[self._rows(unique)]
            check_bits(name, bits, part.expected)


@dataclass(frozen=True)
class Pools:
    """The geometry of a K and a V pool."""

    layout: str = "flat"  # Or NHD or HND.
    blocks: int = 4
    block_size: int = 4
    view: str = "contiguous"  # One of LAYOUTS, or "interleaved" for two views of one array.
    k_format: Format | None = None
    v_format: Format | None = None

    def make(
        self, rng: np.random.Generator, dtype: mx.Dtype, heads: int, sizes: tuple[int, int]
    ) -> list[CheckedPool]:
        leading = {
            "flat": (self.blocks * self.block_size, heads),
            "NHD": (self.blocks, self.block_size, heads),
            "HND": (self.blocks, heads, self.block_size),
        }[self.layout]

        def filled(size: int, kind: mx.Dtype) -> Bits:
            return encode(rng.integers(1, 200, (*leading, size)), kind)

        if self.view == "interleaved":
            parts = [filled(size, dtype) for size in sizes]
            shape = (leading[0], 2, *leading[1:], sizes[0])
            both = place_together(parts, dtype, shape, [lambda x: x[:, 0], lambda x: x[:, 1]])
            return [CheckedPool([one], self.layout, None) for one in both]
        pools = []
        for size, format in zip(sizes, (self.k_format, self.v_format), strict=True):
            arrays = [(size, dtype)]
            if format:
                arrays = [(size * format[0] // 32, mx.uint32), *[(size // format[1], dtype)] * 2]
            placed = [place(filled(n, kind), kind, self.view) for n, kind in arrays]
            pools.append(CheckedPool(placed, self.layout, format))
        return pools


def check_buffers(
    placed: dict[str, Placed], pools: list[CheckedPool], after: list[mx.array]
) -> None:
    """No input has changed, and no sentinel around a pool."""
    for name, one in placed.items():
        one.check(name, after)
    for name, pool in zip(("the K pool", "the V pool"), pools, strict=False):
        for part in pool.parts:
            part.check(name, after)
