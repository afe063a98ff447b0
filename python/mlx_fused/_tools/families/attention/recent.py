"""The 4-bit pools of accelerate: one checked write, and the gather and the attention after it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from ...._extension import ext
from ...verify.arrays import Mismatch, bits_of, check_bits, decode, encode, place, to_mlx
from ...verify.case import Named
from ...verify.oracle import Floats, Ints, dequantize
from . import oracle
from .calls import TOLERANCE, check_heads

_BLOCK, _RECENT = 16, 64


def _transformed(rows: Floats, group: int) -> Floats:
    signs = [[(-1) ** (i & j).bit_count() for j in range(group)] for i in range(group)]
    groups: Floats = rows.reshape(-1, group) @ np.array(signs) / np.sqrt(group)
    return groups.reshape(rows.shape)


def _scatter(rng: np.random.Generator, spans: list[range], tokens: int) -> tuple[Ints, Ints]:
    """A table, and the slots of each sequence's tokens. Only those in its span have one."""
    width = -(-max(1, *map(len, spans)) // _BLOCK) + 1
    table = rng.permutation(len(spans) * width).reshape(len(spans), width)
    slots = np.full((len(spans), tokens), -1)
    for own, blocks, span in zip(slots, table, spans, strict=True):
        column, offset = np.divmod(np.array(span, int) - span.start // _BLOCK * _BLOCK, _BLOCK)
        own[span.start : span.stop] = blocks[column] * _BLOCK + offset
    return table, slots


def _indices(values: Any) -> mx.array:
    return mx.array(np.array(values, np.int32))


@dataclass(frozen=True)
class RecentCall:
    lengths: Sequence[int] = (150, 5, 70)
    recent: Sequence[int] = (64, 4, 64)  # How many tokens before its queries each has unquantized.
    queries: int = 1
    heads: tuple[int, int] = (4, 2)
    sizes: tuple[int, int] = (64, 64)
    group: int = 64
    qv: bool = False
    window: int | None = None
    sinks: bool = False
    view: str = "contiguous"  # Of the queries, and of the new keys and values.

    @property
    def _firsts(self) -> list[int]:
        return [n - self.queries - own for n, own in zip(self.lengths, self.recent, strict=True)]

    def _pools(self, dtype: mx.Dtype, blocks: int, recent_blocks: int) -> list[Any]:
        """All is NaN before it is written."""

        def filled(count: int, size: int) -> mx.array:
            return mx.full((count, _BLOCK, self.heads[1], size), np.nan, dtype)

        def triple(size: int) -> tuple[mx.array, ...]:
            words = mx.zeros((blocks, _BLOCK, self.heads[1], size // 8), mx.uint32)
            return words, filled(blocks, size // self.group), filled(blocks, size // self.group)

        return [*map(triple, self.sizes), *(filled(recent_blocks, size) for size in self.sizes)]

    def _stored(
        self, pool: Any, slots: Ints, given: Floats, is_keys: bool, dtype: mx.Dtype
    ) -> Floats:
        """What a 4-bit pool stands for at these slots. No feature is more than a step off."""
        words, scales, biases = (
            bits.reshape(-1, *bits.shape[2:])[slots] for bits in map(bits_of, pool)
        )
        steps = decode(scales, dtype)
        rows = dequantize(words.astype(np.int64), steps, decode(biases, dtype), given.shape[-1])
        wanted = _transformed(given, self.group) if is_keys else given
        groups = wanted.reshape(*steps.shape, -1)
        errors = np.abs(rows - wanted).reshape(groups.shape).max(-1)
        if not (errors <= np.ptp(groups, axis=-1) / 15 * 1.2).all():
            raise Mismatch(f"a 4-bit pool is up to {errors.max()} off")
        return _transformed(rows, self.group) if is_keys else rows

    def __call__(self, dtype: mx.Dtype) -> None:
        rng, count, longest = np.random.default_rng(5), len(self.lengths), max(self.lengths)
        spans = [range(*ends) for ends in zip(self._firsts, self.lengths, strict=True)]
        table, slots = _scatter(rng, [range(n) for n in self.lengths], longest)
        recent_table, recent_slots = _scatter(rng, spans, longest)
        shapes = ((count, longest, self.heads[1], size) for size in self.sizes)
        bits = [encode(rng.standard_normal(shape), dtype) for shape in shapes]
        k, v = (place(one.swapaxes(1, 2), dtype, self.view).array for one in bits)
        pools = self._pools(dtype, table.size, recent_table.size)
        recent = *pools[2:], _indices(recent_slots)
        pools = ext.write_slots(k, v, pools[0], pools[1], _indices(slots), recent)

        exact, rounded = [decode(one, dtype) for one in bits], []
        is_held, is_recent = slots >= 0, recent_slots >= 0
        for side, size in enumerate(self.sizes):
            rows = bits_of(pools[2 + side]).reshape(-1, self.heads[1], size)
            check_bits("a recent pool", rows[recent_slots[is_recent]], bits[side][is_recent])
            if not np.isnan(decode(np.delete(rows, recent_slots[is_recent], 0), dtype)).all():
                raise Mismatch("a recent pool was written outside its slots")
            rounded.append(own := np.zeros_like(exact[side]))
            given = exact[side][is_held]
            own[is_held] = self._stored(pools[side], slots[is_held], given, side == 0, dtype)

        origins = np.array(self._firsts) // _BLOCK * _BLOCK
        where = [_indices(table), _indices(self.lengths)]
        recent_where = [
            *map(_indices, (recent_table, self.lengths - origins, self._firsts - origins))
        ]
        for side, size in enumerate(self.sizes):
            own_recent = pools[2 + side], *recent_where, side == 0
            shifts = _indices([0] * count)
            dense = ext.gather(pools[side], size, where[0], where[1], shifts, longest, own_recent)
            expected = np.where(is_recent[..., None, None], exact[side], rounded[side])
            got = decode(bits_of(dense), dtype).swapaxes(1, 2)
            check_heads("the gather", got, expected, TOLERANCE[dtype])
        self._attend(rng, dtype, pools, where + recent_where, [*rounded, *exact])

    def _attend(
        self,
        rng: np.random.Generator,
        dtype: mx.Dtype,
        pools: list[Any],
        where: list[mx.array],
        rows: list[Floats],
    ) -> None:
        starts = list(accumulate([self.queries] * len(self.lengths), initial=0))
        q, qv = (
            encode(rng.standard_normal((starts[-1], self.heads[0], size)), dtype)
            for size in (self.sizes[0], self.qv * self.sizes[1])
        )
        sinks, scale = encode(rng.normal(2, 1, self.heads[0]), dtype), self.sizes[0] ** -0.5
        # fmt: off
        out: Any = ext.paged_attention(
            place(q, dtype, self.view).array, pools[0], pools[1], where[1], _indices(starts),
            where[0], to_mlx(qv, dtype) if self.qv else None, scale, True, self.window, None,
            to_mlx(sinks, dtype) if self.sinks else None, None, "NHD", 4, None, False, None,
            (*pools[2:], *where[2:], _indices(self._firsts)),
        )
        # fmt: on
        queries = np.split(decode(np.concatenate([q, qv], -1), dtype), len(self.lengths))

        def exact() -> Iterator[Floats]:
            for index, (length, first) in enumerate(zip(self.lengths, self._firsts, strict=True)):
                seen = oracle.visible(self.queries, length, 0, True, self.window)
                is_recent = oracle.visible(self.queries, length, first, True, _RECENT + 1)
                mask = np.concatenate([seen & ~is_recent, seen & is_recent], 1)
                k, v = (np.concatenate([x[index, :length] for x in rows[i::2]]) for i in (0, 1))
                k = np.concatenate([k, v], -1) if self.qv else k
                own_sinks = decode(sinks, dtype) if self.sinks else None
                yield oracle.attend(queries[index], k, v, mask, scale, None, own_sinks)[0]

        tolerance = TOLERANCE[dtype] * (1 if dtype == mx.float32 else 2)
        check_heads(
            "the output", decode(bits_of(out), dtype), np.concatenate([*exact()]), tolerance
        )


def recent_pools() -> Named:
    plain, verifying = RecentCall(), RecentCall((150, 5, 70), (64, 1, 64), queries=4)
    yield "4 bits with recent keys", plain
    yield "4 bits, verifying", verifying
    yield "4 bits, few recent keys", replace(verifying, recent=(0, 0, 62))
    yield "4 bits, 16 queries", RecentCall((100,), (60,), queries=16)
    yield "4 bits, a prompt", RecentCall((130,), (10,), queries=80, heads=(2, 1))
    yield "4 bits, several spans", RecentCall((330, 700), (64, 64), heads=(2, 1), sinks=True)
    yield "4 bits with sinks", replace(verifying, sinks=True)
    for window in (20, 66, 100):
        yield f"4 bits in a window of {window}", replace(verifying, window=window)
    for sizes, group in (((96, 32), 32), ((128, 128), 64), ((256, 128), 128)):
        yield (
            f"4 bits, heads of {sizes[0]} in groups of {group}",
            replace(plain, sizes=sizes, group=group),
        )
    yield "4 bits, MLA", replace(verifying, heads=(3, 1), sizes=(64, 512), qv=True)
    for view in ("transposed", "odd start"):
        yield f"4 bits, inputs {view}", replace(plain, view=view)
