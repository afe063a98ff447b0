"""One checked call of paged_attention. Calling an instance with a dtype runs it.

The blocks are scattered, and every slot that no query sees holds NaN or an infinity.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from ...._ops import paged_attention
from ...verify.arrays import Bits, Mismatch, bits_of, check_close, decode, encode, place
from ...verify.oracle import Floats, Ints, dequantize
from ...verify.pools import Format
from . import oracle

# The promised error of a head, as a relative 2-norm.
TOLERANCE = {mx.float32: 1e-5, mx.float16: 1e-3, mx.bfloat16: 6e-3}

# The promise is for heads of at least this size. A smaller one is held to the norm of this many.
_SMALLEST_HEAD = 32


def check_heads(name: str, got: Floats, exact: Floats, tolerance: float, floor: Any = 0) -> None:
    if got.shape != exact.shape:
        raise Mismatch(f"{name} has shape {got.shape} instead of {exact.shape}")
    norms = np.maximum(np.linalg.norm(exact, axis=-1), floor)
    errors = np.linalg.norm(got - exact, axis=-1)
    if (wrong := ~(errors <= tolerance * norms)).any():
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise Mismatch(
            f"{name} has {wrong.sum()} of {wrong.size} heads wrong; the first, at {at}, "
            f"is off by {errors[at]:.2e} and has a norm of {norms[at]:.2e}"
        )


def _stored(
    rng: np.random.Generator, values: Floats, dtype: mx.Dtype, format: Format | None
) -> tuple[list[Bits], Floats]:
    """A pool's arrays, and what they stand for. Codes are random, and half the scales negative."""
    if not format:
        rows = encode(values, dtype)
        return [rows], decode(rows, dtype)
    (bits, group), (*outer, size) = format, values.shape
    words = rng.integers(0, 2**32, (*outer, size * bits // 32))
    signs = rng.choice([-1, 1], (*outer, size // group))
    widths = signs * rng.uniform(2, 4, signs.shape)
    scales, biases = encode(widths / 2**bits, dtype), encode(widths / -2, dtype)
    exact = dequantize(words, decode(scales, dtype), decode(biases, dtype), size)
    return [words.astype(np.uint32), scales, biases], exact


@dataclass(frozen=True)
class AttentionCall:
    lengths: Sequence[int] = (70, 5, 130)
    queries: Sequence[int] | None = None  # For each sequence. Without them, no cu_seqlens.
    heads: tuple[int, int] = (4, 2)
    size: int = 64
    v_size: int | None = None
    layout: Literal["NHD", "HND", "flat"] = "NHD"
    block_size: int = 16
    dense: bool = False  # No table: sequence b is block b.
    k_format: Format | None = None
    v_format: Format | None = None
    mla: bool = False  # V is the first features of K.
    qv: bool = False
    view: str = "contiguous"  # Of every array.
    index_dtype: mx.Dtype = mx.int32
    causal: bool = True
    window: int | None = None
    starts: Sequence[int] | None = None
    scale: float | None = None
    softcap: float | None = None
    sinks: float | None = None  # Their mean.
    float32_sinks: bool = False
    padding: tuple[int, int] = (0, 0)  # Rows of no sequence, before and after.
    width: int | None = None  # Of the table, if not what the longest sequence needs.
    # By sequence and column, entries of the table that take the place of good ones.
    bad_blocks: dict[tuple[int, int], int] = field(default_factory=dict)
    # Makes the scores of all keys, or of this one alone, this much higher.
    boost: tuple[float, int | None] = (0, None)
    seed: int = 0

    def _table(self, rng: np.random.Generator, masks: list[oracle.Mask]) -> tuple[Ints, int]:
        """The table, with -1 wherever no query sees a key, and the number of blocks."""
        if self.dense:
            return np.arange(len(masks))[:, None], len(masks)
        used = np.zeros((len(masks), -(-max((0, *self.lengths)) // self._block_size)), bool)
        for own, mask in zip(used, masks, strict=True):
            own[np.flatnonzero(mask.any(0)) // self._block_size] = True
        table, blocks = np.full(used.shape, -1), int(used.sum()) + 1 if used.any() else 0
        table[used] = rng.permutation(blocks)[: used.sum()]
        for at, block in self.bad_blocks.items():
            table[at] = block
        if self.width is not None:
            table = np.pad(table, ((0, 0), (0, self.width)), constant_values=-1)[:, : self.width]
        return table, blocks

    @property
    def _block_size(self) -> int:
        return 1 if self.layout == "flat" else self.block_size

    def _slots(self, blocks_of_sequence: Ints, blocks: int, keys: int) -> Ints:
        """Of each key, or -1."""
        column, offset = np.divmod(np.arange(keys), self._block_size)
        block = np.append(blocks_of_sequence, -1)[np.minimum(column, len(blocks_of_sequence))]
        return np.where((block >= 0) & (block < blocks), block * self._block_size + offset, -1)

    def _pool(self, parts: list[Bits], seen: oracle.Mask, dtype: mx.Dtype) -> Any:
        arrays = []
        for index, part in enumerate(parts):
            kind = mx.uint32 if len(parts) == 3 and index == 0 else dtype
            if kind == dtype:
                part[~seen] = encode(np.resize([np.nan, np.inf], part[~seen].shape), dtype)
            if self.layout != "flat":
                blocks = len(part) // self.block_size
                part = part.reshape(blocks, self.block_size, *part.shape[1:])
            part = part.swapaxes(1, 2) if self.layout == "HND" else part
            arrays.append(place(part, kind, self.view).array)
        return arrays if len(arrays) == 3 else arrays[0]

    def _indices(self, values: Any) -> mx.array:
        return place(encode(values, self.index_dtype), self.index_dtype, self.view).array

    def prepare(self, dtype: mx.Dtype) -> tuple[dict[str, Any], Floats, Floats, Floats]:
        """The arguments, the exact output and lse, and the least norm to allow for in a head."""
        rng = np.random.default_rng(self.seed)
        counts = [1] * len(self.lengths) if self.queries is None else self.queries
        rows = list(accumulate(counts, initial=self.padding[0]))
        tokens, v_size = rows[-1] + self.padding[1], self.v_size or self.size
        masks = [
            oracle.visible(n, length, start, self.causal, self.window)
            for n, length, start in zip(
                counts, self.lengths, self.starts or [0] * len(counts), strict=True
            )
        ]
        table, blocks = self._table(rng, masks)
        slots = [self._slots(t, blocks, m.shape[1]) for t, m in zip(table, masks, strict=True)]
        masks = [mask & (own >= 0) for mask, own in zip(masks, slots, strict=True)]

        scale = (self.size + self.qv * v_size) ** -0.5 if self.scale is None else self.scale
        leading = (blocks * self._block_size, self.heads[1])
        queries = rng.standard_normal((tokens, self.heads[0], self.size))
        keys = rng.standard_normal((*leading, self.size))
        boost, boosted = self.boost
        if boost:
            queries[..., 0], keys[..., 0] = 256, 0
            for own in slots:
                keys[own if boosted is None else own[boosted], :, 0] = boost / 256 / scale
        q = encode(queries, dtype)
        k_parts, k = _stored(rng, keys, dtype, self.k_format)
        v_parts, v = _stored(rng, rng.standard_normal((*leading, v_size)), dtype, self.v_format)
        v = k[..., :v_size] if self.mla else v
        sink_dtype = mx.float32 if self.float32_sinks else dtype
        sinks = encode(rng.normal(self.sinks or 0, 1, self.heads[0]), sink_dtype)
        qv = encode(rng.standard_normal((tokens, self.heads[0], self.qv * v_size)), dtype)
        queries = np.concatenate([decode(q, dtype), decode(qv, dtype)], -1)
        k = np.concatenate([k, v], -1) if self.qv else k

        out = np.zeros((tokens, self.heads[0], v_size))
        lse, floor = np.full(out.shape[:2], -np.inf), np.zeros(out.shape[:2])
        seen = np.zeros(leading[0], bool)
        for first, end, mask, own in zip(rows, rows[1:], masks, slots, strict=False):
            own, mask = own[mask.any(0)], mask[:, mask.any(0)]
            seen[own] = True
            wider = np.pad(v[own], ((0, 0), (0, 0), (0, max(_SMALLEST_HEAD - v_size, 0))))
            wider[..., v_size:] = rng.standard_normal(wider[..., v_size:].shape)
            result, lse[first:end] = oracle.attend(
                queries[first:end],
                k[own],
                wider,
                mask,
                scale,
                self.softcap,
                None if self.sinks is None else decode(sinks, sink_dtype),
            )
            out[first:end], floor[first:end] = result[..., :v_size], np.linalg.norm(result, axis=-1)

        k_pool = self._pool(k_parts, seen, dtype)
        arguments = {
            "q": place(q, dtype, self.view).array,
            "k_pool": k_pool,
            "v_pool": k_pool[..., :v_size] if self.mla else self._pool(v_parts, seen, dtype),
            "kv_lens": self._indices(self.lengths),
            "cu_seqlens": None if self.queries is None else self._indices(rows),
            "block_table": None if self.dense else self._indices(table),
            "qv": place(qv, dtype, self.view).array if self.qv else None,
            "scale": self.scale,
            "causal": self.causal,
            "window_size": self.window,
            "softcap": self.softcap,
            "sinks": None if self.sinks is None else place(sinks, sink_dtype, self.view).array,
            "kv_starts": None if self.starts is None else self._indices(self.starts),
            "layout": "HND" if self.layout == "HND" else "NHD",
            "v_bits": self.v_format[0] if self.v_format and self.v_size and not self.qv else None,
        }
        return arguments, out, lse, floor

    def __call__(self, dtype: mx.Dtype) -> list[Bits]:
        """Returns the bits of the output and of the lse."""
        arguments, exact, exact_lse, floor = self.prepare(dtype)
        is_valid = not self.bad_blocks and self.width is None and min((0, *self.lengths)) >= 0
        out, lse = map(bits_of, paged_attention(**arguments, return_lse=True, validate=is_valid))

        is_rounded = dtype != mx.float32 and (self.k_format or self.v_format)
        tolerance = TOLERANCE[dtype] * (2 if is_rounded else 1)
        # Tensor cores take a decoded key in the dtype, and its error grows with the scores' size.
        if is_rounded and self.k_format and self.scale:
            tolerance *= max(abs(self.scale) * self.size**0.5, 1)
        # A float32 score is only so exact, and a weight is off by as much as its score.
        if self.boost[1] is None:
            tolerance += abs(self.boost[0]) * 2.0**-21
        # Under a high sink, an output is too small for its dtype to keep all of its bits.
        floor = np.maximum(floor, (2.0**-11 if dtype == mx.float16 else 1e-30) * (floor > 0))
        check_heads("the output", decode(out, dtype), exact, tolerance, floor)
        size = np.where(np.isinf(exact_lse), 0, np.abs(exact_lse))
        error = 1e-6 * size + (2 * tolerance if is_rounded else 1e-5)
        check_close("the lse", lse, mx.float32, exact_lse, error)
        return [out, lse]
