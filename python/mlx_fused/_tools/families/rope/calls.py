"""One checked call of each op of the RoPE family. Calling an instance with a dtype runs it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from .... import _ops
from ...._extension import ext
from ...verify import oracle
from ...verify.arrays import (
    Bits,
    Placed,
    bits_of,
    check_bits,
    decode,
    encode,
    place,
    place_together,
    to_mlx,
)
from ...verify.oracle import Ints
from ...verify.pools import Pools, check_buffers
from .oracle import RotarySpec
from .rotated import NORM_EPS, check_rotated, make_rotary


def _layout(pools: Pools) -> Literal["NHD", "HND"]:
    return "HND" if pools.layout == "HND" else "NHD"


def _indices(values: Any, dtype: mx.Dtype, view: str) -> Placed:
    return place(encode(values, dtype), dtype, view)


def _spoil(bits: Bits, dtype: mx.Dtype, features: slice) -> None:
    """Fills features with infinities, a negative zero and NaNs that have payloads."""
    infinity, minus_infinity, minus_zero = encode([np.inf, -np.inf, -0.0], dtype)
    odd = [infinity, minus_infinity, minus_zero, infinity + 1, np.iinfo(bits.dtype).max]
    bits[..., features] = np.resize(np.array(odd, bits.dtype), bits[..., features].shape)


@dataclass(frozen=True)
class PoolCall:
    """rope_pool_fused, and the Rotary alone."""

    tokens: int = 3
    heads: tuple[int, int] = (5, 2)
    size: int = 64
    v_size: int | None = None
    rotation: RotarySpec | None = None  # None passes rope_base.
    positions: Sequence[Any] | None = None
    slots: Sequence[int] | None = None
    pools: Pools = field(default_factory=Pools)
    view: str = "contiguous"  # One of LAYOUTS, "broadcast", or "projection" for a split array.
    index_dtype: mx.Dtype = mx.int32
    index_view: str = "contiguous"
    norms: str = ""  # Which of "qk" have one.
    norm_view: str = "contiguous"
    float32_norms: bool = False
    data: str = "normal"  # Or "not finite", "flat groups" or "large".
    seed: int = 0

    def _inputs(
        self, rng: np.random.Generator, dtype: mx.Dtype, rotation: RotarySpec
    ) -> list[Placed]:
        q_heads, heads = self.heads
        shapes = [(q_heads, self.size), (heads, self.size), (heads, self.v_size or self.size)]
        values = [rng.standard_normal((self.tokens, *shape)) for shape in shapes]
        for x in values if self.data == "flat groups" else ():
            x[0::5], x[1::5], x[2::5], x[3::5] = 0.0, 3.0, -1.5, -np.abs(x[3::5]) - 5
        scale = 12_000 if self.data == "large" else 1
        q, k, v = (encode(np.clip(x * scale, -40_000, 40_000), dtype) for x in values)
        if self.data == "not finite":
            _spoil(v, dtype, slice(None))
            for x in (q, k):
                _spoil(x, dtype, slice(rotation.start))
                _spoil(x, dtype, slice(rotation.start + rotation.dims, None))
        if self.view != "projection":
            return [place(x, dtype, self.view) for x in (q, k, v)]
        return place_together(
            [q, k, v],
            dtype,
            (self.tokens, q_heads + 2 * heads, self.size),
            [lambda x: x[:, :q_heads], lambda x: x[:, q_heads:-heads], lambda x: x[:, -heads:]],
        )

    def _tokens(self, rng: np.random.Generator, rotation: RotarySpec) -> tuple[Ints, Ints]:
        rows = () if rotation.axes is None else (max(rotation.axes) + 1,)
        positions = rng.integers(0, rotation.table or 200_000, (*rows, self.tokens))
        capacity = self.pools.blocks * self.pools.block_size
        slots = rng.permutation(max(capacity, self.tokens))[: self.tokens]
        return (
            np.array(positions if self.positions is None else self.positions, np.int64),
            np.array(slots if self.slots is None else self.slots, np.int64),
        )

    def __call__(self, dtype: mx.Dtype) -> list[Bits]:
        """Returns the bits of q_rot and k_rot."""
        rng = np.random.default_rng(self.seed)
        rotation = self.rotation or RotarySpec(self.size)
        rotary = make_rotary(rotation)
        positions, slots = self._tokens(rng, rotation)
        placed = dict(zip("qkv", self._inputs(rng, dtype, rotation), strict=True))
        placed["positions"] = _indices(positions, self.index_dtype, self.index_view)
        placed["slots"] = _indices(slots, self.index_dtype, self.index_view)
        pools = self.pools.make(rng, dtype, self.heads[1], (self.size, self.v_size or self.size))
        norm_dtype = mx.float32 if self.float32_norms else dtype
        norms = {
            name: place(
                encode(rng.uniform(-1.2, 1.2, self.size), norm_dtype), norm_dtype, self.norm_view
            )
            for name in self.norms
        }

        def call(q: mx.array, k: mx.array, v: mx.array, k_pool: Any, v_pool: Any) -> Any:
            return _ops.rope_pool_fused(
                q,
                k,
                v,
                placed["positions"].array,
                placed["slots"].array,
                k_pool,
                v_pool,
                rope_base=None if self.rotation else rotation.base,
                rotary=rotary if self.rotation else None,
                q_norm=norms["q"].array if "q" in norms else None,
                k_norm=norms["k"].array if "k" in norms else None,
                norm_eps=NORM_EPS,
                layout=_layout(self.pools),
            )

        q, k, v = (placed[name] for name in "qkv")
        outputs = call(q.array, k.array, v.array, pools[0].argument, pools[1].argument)
        rotated = [bits_of(x) for x in outputs[:2]]
        for name, got in zip("qk", rotated, strict=True):
            norm = decode(norms[name].expected, norm_dtype) if name in norms else None
            check_rotated(
                f"{name}_rot", got, placed[name].expected, dtype, positions, rotation, norm
            )
        pools[0].expect("the K pool", outputs[2], slots, rotated[1], dtype)
        pools[1].expect("the V pool", outputs[3], slots, v.expected, dtype)
        if "q" not in norms:
            check_bits("Rotary(q)", bits_of(rotary(q.array, placed["positions"].array)), rotated[0])
        check_buffers(placed, pools, outputs)

        if self.view != "contiguous":
            q_copy, k_copy, v_copy = (to_mlx(x.expected, dtype) for x in (q, k, v))
            again = call(q_copy, k_copy, v_copy, *outputs[2:])
            for name, x, expected in zip(("q_rot", "k_rot"), again, rotated, strict=False):
                check_bits(f"{name} of contiguous copies", bits_of(x), expected)
        return rotated


@dataclass(frozen=True)
class AppendCall:
    """append_kv and locate_tokens."""

    seqlens: Sequence[int] = (3, 0, 5)
    cu_seqlens: Sequence[int] = (0, 2, 5, 6)
    tokens: int = 6
    block_table: Sequence[Sequence[int]] | None = None
    pools: Pools = field(default_factory=lambda: Pools("NHD", 4, 8))
    heads: int = 3
    size: int = 64
    v_size: int | None = None
    rotation: RotarySpec | None = None
    view: str = "contiguous"
    index_dtype: mx.Dtype = mx.int32
    index_view: str = "contiguous"
    rising: bool = True  # If not, the tokens may go to any of their possible slots.

    def __call__(self, dtype: mx.Dtype) -> None:
        rng = np.random.default_rng(1)
        sizes = (self.size, self.v_size or self.size)
        k, v = (
            place(
                encode(rng.standard_normal((self.tokens, self.heads, n)), dtype), dtype, self.view
            )
            for n in sizes
        )
        given = {"seqlens": self.seqlens, "cu_seqlens": self.cu_seqlens, "table": self.block_table}
        placed = {
            name: _indices(values, self.index_dtype, self.index_view)
            for name, values in given.items()
            if values is not None
        }
        batch = placed["seqlens"].array, placed["cu_seqlens"].array
        table = placed["table"].array if "table" in placed else None
        block_size = self.pools.block_size

        found = _ops.locate_tokens(*batch, self.tokens, block_size=block_size, block_table=table)
        positions, slots = (np.array(x.tolist(), np.int64) for x in found)
        if self.rising:
            exact = oracle.locate(
                self.seqlens, self.cu_seqlens, self.tokens, block_size, self.block_table
            )
            check_bits("positions", positions, np.clip(exact[0], 1 - 2**31, 2**31 - 1))
            check_bits("slots", slots, exact[1])

        rotary = make_rotary(self.rotation) if self.rotation else None
        rows = k.expected
        if rotary and self.rotation:
            rows = bits_of(rotary(k.array, found[0]))
            check_rotated("k", rows, k.expected, dtype, positions, self.rotation)
        pools = self.pools.make(rng, dtype, self.heads, sizes)
        caches: Any = _ops.append_kv(
            k.array,
            v.array,
            pools[0].argument,
            pools[1].argument,
            *batch,
            rotary=rotary,
            block_table=table,
            layout=_layout(self.pools),
        )
        pools[0].expect("the K cache", caches[0], slots, rows, dtype)
        pools[1].expect("the V cache", caches[1], slots, v.expected, dtype)
        check_buffers({"k": k, "v": v, **placed}, pools, caches)


def _by_token(x: Bits) -> Bits:
    """[B, ..., T, D] as [B * T, heads, D]."""
    batch, length, size = x.shape[0], x.shape[-2], x.shape[-1]
    heads = int(np.prod(x.shape[1:-2]))
    return x.reshape(batch, heads, length, size).swapaxes(1, 2).reshape(batch * length, heads, size)


def _positions(offset: Any, batch: int, length: int) -> Ints:
    firsts = np.broadcast_to(np.array(offset, np.int64).reshape(-1, 1), (batch, 1))
    return (firsts + np.arange(length)).reshape(-1)


@dataclass(frozen=True)
class RopeCall:
    """rope. Its freqs have to be float32 numbers."""

    shape: tuple[int, ...] = (2, 5, 3, 64)
    rotation: RotarySpec = field(default_factory=lambda: RotarySpec(64))
    offset: int | Sequence[int] = 1000
    offset_dtype: mx.Dtype | None = None  # None passes an int.
    view: str = "contiguous"
    donated: bool = False

    def __call__(self, dtype: mx.Dtype) -> None:
        r = self.rotation
        x = place(
            encode(np.random.default_rng(2).standard_normal(self.shape), dtype), dtype, self.view
        )
        placed = {"a": x}
        offset: Any = self.offset
        if self.offset_dtype is not None:
            placed["offset"] = _indices(offset, self.offset_dtype, "every other")
            offset = placed["offset"].array
        if r.freqs is not None:
            placed["freqs"] = place(encode(r.freqs, mx.float32), mx.float32, "reversed")
        result = _ops.rope(
            mx.negative(mx.negative(x.array)) if self.donated else x.array,
            r.dims,
            traditional=r.traditional,
            base=r.base if r.freqs is None else None,
            scale=r.scale,
            offset=offset,
            freqs=None if r.freqs is None else placed["freqs"].array,
        )
        positions = _positions(self.offset, self.shape[0], self.shape[-2])
        check_rotated("a", _by_token(bits_of(result)), _by_token(x.expected), dtype, positions, r)
        check_buffers(placed, [], [result])


@dataclass(frozen=True)
class CacheCall:
    """The private op behind accelerate, on [B, H, L, D] inputs."""

    offset: int | Sequence[int] = (7, -2)
    index: int = 5
    length: int = 3
    pools: Pools = field(default_factory=lambda: Pools("HND", 2, 8))
    normed: bool = False
    slots: Sequence[Sequence[int]] | None = None  # In the place of `index`, for paged pools.
    rotates: bool = True
    biased: str = ""  # Those of q, k and v whose projections have a bias.
    bias_view: str = "contiguous"

    def __call__(self, dtype: mx.Dtype) -> None:
        rng, rotation = np.random.default_rng(3), RotarySpec(64)
        batch = len(self.slots) if self.slots else self.pools.blocks
        q, k, v = (
            place(
                encode(rng.standard_normal((batch, n, self.length, 64)), dtype),
                dtype,
                "outer transposed",
            )
            for n in (5, 2, 2)
        )
        gains = encode(rng.uniform(0.5, 1.5, 64), dtype)
        weight = to_mlx(gains, dtype) if self.normed else None
        pools = self.pools.make(rng, dtype, 2, (64, 64))
        rotary = make_rotary(rotation)
        offset = self.offset if isinstance(self.offset, int) else mx.array(list(self.offset))
        operands = k.array, v.array, pools[0].argument, pools[1].argument
        listed = mx.array(list(self.slots)) if self.slots else None
        slots = _positions(
            np.arange(batch) * self.pools.block_size + self.index, batch, self.length
        )
        slots = np.ravel(self.slots) if self.slots else slots
        if not self.rotates:
            written: Any = ext.write_slots(*operands, listed, None)
            for name, pool, after, new in zip("KV", pools, written, (k, v), strict=True):
                pool.expect(f"the {name} pool", after, slots, _by_token(new.expected), dtype)
            check_buffers({"k": k, "v": v}, pools, written)
            return
        biases, sums = [], []
        for name, x in zip("qkv", (q, k, v), strict=True):
            total, bias = _by_token(x.expected), None
            if name in self.biased:
                bits = encode(rng.standard_normal(total.shape[1:]), dtype)
                bias = place(bits.ravel(), dtype, self.bias_view).array
                total = bits_of(to_mlx(total, dtype) + to_mlx(bits, dtype))  # As stock rounds it.
            biases.append(bias)
            sums.append(total)
        rest: Any = offset, self.index, listed, rotary._native, weight, weight, NORM_EPS, *biases
        rest += (None,)
        outputs: Any = ext.rope_cache(q.array, *operands, *rest)

        positions = _positions(self.offset, batch, self.length)
        norm = decode(gains, dtype) if self.normed else None
        got = _by_token(bits_of(outputs[0]))
        check_rotated("q", got, sums[0], dtype, positions, rotation, norm)
        # The rows that the public op, which has cases of its own, makes of the same keys.
        keys = to_mlx(sums[1], dtype)
        nowhere, no_pool = mx.full(len(slots), -1), mx.zeros((0, 2, 64), dtype)
        rows = _ops.rope_pool_fused(
            *(keys, keys, keys, mx.array(positions), nowhere, no_pool, no_pool),
            rotary=rotary,
            k_norm=weight,
            norm_eps=NORM_EPS,
        )[1]
        # A dense cache is a value, so one that is still held is copied and stays as it was.
        if not self.slots:
            check_buffers({}, pools, outputs)
        pools[0].expect("the K cache", outputs[1], slots, bits_of(rows), dtype)
        pools[1].expect("the V cache", outputs[2], slots, sums[2], dtype)
        check_buffers({"q": q, "k": k, "v": v}, pools if self.slots else [], outputs)
