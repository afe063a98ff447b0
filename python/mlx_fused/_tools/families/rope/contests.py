"""Contests for the RoPE family. The default heads are those of Llama 3 8B."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from .... import _ops
from ...._ops.rotary import Rotary
from ...bench.timing import Chain, Contest, Timed, normal

BASE = 500_000.0
EPS = 1e-6
BLOCK_SIZE = 16
SPARE_SLOTS = 4096
GROUP_SIZE = 64

# (q, k, v, k_pool, v_pool, *what the step shares) -> (q, k_pool, v_pool)
Layer = Callable[..., tuple[mx.array, Any, Any]]


def _fast_rope(x: mx.array, positions: mx.array) -> mx.array:
    return mx.fast.rope(
        x[:, :, None], x.shape[-1], traditional=False, base=BASE, scale=1.0, offset=positions
    )[:, :, 0]


def _table_rope(x: mx.array, cos: mx.array, signed_sin: mx.array) -> mx.array:
    halves = mx.unflatten(x, -1, (2, -1))
    return mx.flatten(halves * cos + halves[:, :, ::-1] * signed_sin, -2)


def _store(pool: Any, slots: mx.array, rows: mx.array, bits: int) -> Any:
    if not bits:
        pool[slots] = rows
        return pool
    for part, values in zip(pool, mx.quantize(rows, GROUP_SIZE, bits), strict=True):
        part[slots] = values
    return pool


@dataclass(frozen=True)
class PoolWrite:
    """rope_pool_fused. The baseline covers `heads` to `bits`; the rest varies the op alone."""

    heads: tuple[int, int, int] = (32, 8, 128)
    dtype: mx.Dtype = mx.bfloat16
    norm: bool = False
    bits: int = 0
    rotary: Rotary | None = None
    axes: int = 0
    layout: str = "flat"
    v_size: int | None = None
    projection: bool = False  # q, k and v are views of one array.
    pool_factor: int = 1

    def moved(self, tokens: int) -> int:
        q_heads, heads, size = self.heads
        stored = self.bits / 8 + 2 * self.dtype.size / GROUP_SIZE if self.bits else self.dtype.size
        both = heads * (size + (self.v_size or size))
        return int(
            tokens * (self.dtype.size * ((2 * q_heads + heads) * size + both) + stored * both)
        )

    def _pool(self, slots: int, size: int) -> Any:
        blocks, heads = slots // BLOCK_SIZE, self.heads[1]
        shape = {
            "flat": (slots, heads, size),
            "NHD": (blocks, BLOCK_SIZE, heads, size),
            "HND": (blocks, heads, BLOCK_SIZE, size),
        }[self.layout]
        pool = mx.zeros(shape, self.dtype)
        return list(mx.quantize(pool, GROUP_SIZE, self.bits)) if self.bits else pool

    def _inputs(self, tokens: int) -> list[mx.array]:
        q_heads, heads, size = self.heads
        if self.projection:
            whole = normal(tokens, q_heads + 2 * heads, size, dtype=self.dtype)
            return list(mx.split(whole, [q_heads, q_heads + heads], axis=1))
        shapes = (q_heads, size), (heads, size), (heads, self.v_size or size)
        return [normal(tokens, *shape, dtype=self.dtype) for shape in shapes]

    def __call__(self, tokens: int) -> Contest:
        chain, size = Chain(self.moved(tokens)), self.heads[2]
        capacity = (tokens + SPARE_SLOTS) // BLOCK_SIZE * BLOCK_SIZE * self.pool_factor
        positions = mx.random.randint(0, 4096, (self.axes, tokens) if self.axes else (tokens,))
        slots = mx.random.permutation(capacity)[:tokens].astype(mx.int32)
        gain = 1 + 0.1 * normal(size, dtype=self.dtype) if self.norm else None
        rates = BASE ** (-mx.arange(0, size, 2) / size)
        signs = mx.array([[-1], [1]], self.dtype)
        inputs = [self._inputs(tokens) for _ in range(chain.sets)]
        pools = [[self._pool(capacity, n) for n in (size, self.v_size or size)] for _ in inputs]
        mx.eval(positions, slots, gain, rates, inputs, pools)
        rotary = self.rotary or Rotary(size, base=BASE)
        layout: Any = "HND" if self.layout == "HND" else "NHD"

        def fused(q: mx.array, k: mx.array, v: mx.array, k_pool: Any, v_pool: Any) -> Any:
            q, _, k_pool, v_pool = _ops.rope_pool_fused(
                q, k, v, positions, slots, k_pool, v_pool,
                rotary=rotary, q_norm=gain, k_norm=gain, layout=layout,
            )  # fmt: skip
            return q, k_pool, v_pool

        def stock(rotate: Callable[..., mx.array]) -> Layer:
            def layer(
                q: mx.array, k: mx.array, v: mx.array, k_pool: Any, v_pool: Any, *shared: mx.array
            ) -> Any:
                if gain is not None:
                    q, k = mx.fast.rms_norm(q, gain, EPS), mx.fast.rms_norm(k, gain, EPS)
                at, *angles = shared
                k_pool = _store(k_pool, at, rotate(k, *angles), self.bits)
                return rotate(q, *angles), k_pool, _store(v_pool, at, v, self.bits)

            return layer

        def tables() -> tuple[mx.array, ...]:
            angles = positions[:, None, None, None] * rates
            cos, sin = mx.cos(angles).astype(self.dtype), mx.sin(angles).astype(self.dtype)
            return slots, cos, sin * signs

        def chained(layer: Layer, once_a_step: Callable[[], tuple[mx.array, ...]]) -> Timed:
            def step() -> Any:
                shared, q = once_a_step(), inputs[0][0]
                for index in range(chain.layers):
                    turn = index % len(inputs)
                    own_q, k, v = inputs[turn]
                    q, *pools[turn] = layer(
                        own_q if self.projection else q, k, v, *pools[turn], *shared
                    )
                return q, pools

            return step

        return Contest(
            chain,
            chained(fused, tuple),
            {
                "mx.fast.rope": chained(stock(_fast_rope), lambda: (slots, positions)),
                "compiled": chained(mx.compile(stock(_fast_rope)), lambda: (slots, positions)),
                "compiled, cos/sin once a step": chained(mx.compile(stock(_table_rope)), tables),
            },
            has_split_path=True,
        )


def rope(tokens: int, *, transposed: bool = False, lazy_freqs: bool = False) -> Contest:
    """rope on [1, 32, T, 128], which is contiguous, or transposed as it is in a model."""
    chain = Chain(tokens * 32 * 128 * 4)
    first = normal(1, 32, tokens, 128, dtype=mx.bfloat16)
    freqs = BASE ** (mx.arange(0, 128, 2) / 128) if lazy_freqs else None
    base = None if lazy_freqs else BASE
    mx.eval(freqs)

    def step(op: Callable[..., mx.array]) -> mx.array:
        x = first
        for _ in range(chain.layers):
            x = x.reshape(1, tokens, 32, 128).swapaxes(1, 2) if transposed else x
            x = op(x, 128, traditional=False, base=base, scale=1.0, offset=100, freqs=freqs)
        return x

    return Contest(chain, partial(step, _ops.rope), {"mx.fast.rope": partial(step, mx.fast.rope)})


def append_kv(tokens: int, *, sequences: int = 10) -> Contest:
    """append_kv with a rotation and a block table. The baseline is given its slots for nothing."""
    sequences, heads, size, held = min(sequences, tokens), 8, 128, 5
    chain = Chain(tokens * heads * size * 8)
    columns = (held + tokens // sequences) // BLOCK_SIZE + 1
    table = mx.random.permutation(sequences * columns).reshape(sequences, columns)
    seqlens = mx.full(sequences, held)
    starts = mx.array([tokens * b // sequences for b in range(sequences + 1)])
    positions, slots = _ops.locate_tokens(
        seqlens, starts, tokens, block_size=BLOCK_SIZE, block_table=table
    )
    inputs = [
        [normal(tokens, heads, size, dtype=mx.bfloat16) for _ in "kv"] for _ in range(chain.sets)
    ]
    paged = [
        [mx.zeros((table.size, BLOCK_SIZE, heads, size), mx.bfloat16) for _ in "kv"] for _ in inputs
    ]
    flat = [
        [mx.zeros((table.size * BLOCK_SIZE, heads, size), mx.bfloat16) for _ in "kv"]
        for _ in inputs
    ]
    mx.eval(table, seqlens, positions, slots, paged, flat)
    rotary = Rotary(size, base=BASE)

    def fused(k: mx.array, v: mx.array, k_cache: mx.array, v_cache: mx.array) -> Any:
        return _ops.append_kv(
            k, v, k_cache, v_cache, seqlens, starts, rotary=rotary, block_table=table
        )

    def stock(k: mx.array, v: mx.array, k_cache: mx.array, v_cache: mx.array) -> Any:
        return _store(k_cache, slots, _fast_rope(k, positions), 0), _store(v_cache, slots, v, 0)

    def step(layer: Callable[..., Any], caches: list[list[mx.array]]) -> Any:
        for index in range(chain.layers):
            turn = index % len(inputs)
            caches[turn] = layer(*inputs[turn], *caches[turn])
        return caches

    return Contest(
        chain,
        partial(step, fused, paged),
        {"eager": partial(step, stock, flat), "compiled": partial(step, mx.compile(stock), flat)},
        has_split_path=True,
    )


CONTESTS = {
    "rope_pool_fused": PoolWrite(),
    "norm": PoolWrite(norm=True),
    "norm_8bit": PoolWrite(norm=True, bits=8),
    "rope": rope,
    "rope_transposed": partial(rope, transposed=True),
    "rope_freqs": partial(rope, lazy_freqs=True),
    "append_kv": append_kv,
}
