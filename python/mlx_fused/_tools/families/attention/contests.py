"""Contests for paged_attention, with the heads of Llama-3-8B in scattered blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx

from ...._backends import on_gpu
from ...._ops import paged_attention
from ...bench.timing import Chain, Contest, normal

GROUP_SIZE = 64
DTYPE = mx.bfloat16

# A larger batch has shorter sequences, so that a Mac with 8 GB can hold its pools.
_MOST_SEQUENCES = 32


def sdpa(q: mx.array, k: mx.array, v: mx.array, mask: mx.array | str | None) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)


@dataclass
class Workload:
    """Sequences of these lengths, of which the last `new` tokens are queries."""

    new: int
    lengths: Sequence[int]
    bits: int | None = None  # Of quantized pools.
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    block_size: int = 16
    spare_blocks: int = 0  # In the pools, but in no sequence.

    def __post_init__(self) -> None:
        used = [-(-length // self.block_size) for length in self.lengths]
        blocks = sum(used) + self.spare_blocks
        order = mx.random.permutation(blocks).astype(mx.int32)
        self.blocks = [order[a:b] for a, b in pairwise(accumulate(used, initial=0))]
        self.table = mx.stack([mx.pad(own, (0, max(used) - own.size)) for own in self.blocks])
        self.kv_lens = mx.array([*self.lengths])
        self.cu_seqlens = mx.arange(len(used) + 1) * self.new if self.new > 1 else None
        self.q = normal(len(used) * self.new, self.heads, self.size, dtype=DTYPE)
        bits = self.bits + 32 / GROUP_SIZE if self.bits else 16
        self.chain = Chain(int(sum(self.lengths) * 2 * self.kv_heads * self.size * bits / 8))
        self.pools = [[self._pool(blocks) for _ in "kv"] for _ in range(self.chain.sets)]
        mx.eval(self.blocks, self.table, self.kv_lens, self.cu_seqlens)

    def _pool(self, blocks: int) -> Any:
        pool: Any = normal(blocks, self.block_size, self.kv_heads, self.size, dtype=DTYPE)
        if self.bits:
            mx.eval(pool := mx.quantize(pool, GROUP_SIZE, self.bits))
        return pool

    def layer(self, q: mx.array, index: int, **options: Any) -> Any:
        k_pool, v_pool = self.pools[index % len(self.pools)]
        return paged_attention(
            q, k_pool, v_pool, self.kv_lens, self.cu_seqlens, block_table=self.table, **options
        )

    def fused(self) -> mx.array:
        q = self.q
        for index in range(self.chain.layers):
            q = self.layer(q, index)
        return q

    def _copy_out(self, pool: Any, blocks: mx.array) -> mx.array:
        """[sequences, heads, keys, head size], for a table or some of its rows."""
        if self.bits:
            words, scales, biases = (part[blocks] for part in pool)
            pool = mx.dequantize(words, scales, biases, GROUP_SIZE, self.bits)
        rows: mx.array = pool if self.bits else pool[blocks]
        return rows.flatten(1, 2).swapaxes(1, 2)

    def gather(self) -> mx.array:
        """Stock MLX: it copies out each sequence, or all at once if their lengths are equal."""
        mask = "causal" if self.new > 1 else None
        q = mx.unflatten(self.q, 0, (-1, self.new)).swapaxes(1, 2)
        parts = [(own[None], n) for own, n in zip(self.blocks, self.lengths, strict=True)]
        parts = [(self.table, self.lengths[0])] if len(set(self.lengths)) == 1 else parts
        for index in range(self.chain.layers):
            pools, outs = self.pools[index % len(self.pools)], []
            for i, (blocks, length) in enumerate(parts):
                k, v = (self._copy_out(pool, blocks)[:, :, :length] for pool in pools)
                outs.append(sdpa(q[i : i + len(blocks)], k, v, mask=mask))
            q = mx.concatenate(outs)
        return q.swapaxes(1, 2).flatten(0, 1)

    def contest(self) -> Contest:
        return Contest(self.chain, self.fused, {"gather": self.gather})


def decoding(tokens: int, bits: int | None = None) -> Contest:
    """One query for each sequence. Up to 32 sequences have 1,000 keys each."""
    return Workload(
        1, [1000 * _MOST_SEQUENCES // max(tokens, _MOST_SEQUENCES) + 1] * tokens, bits
    ).contest()


def long_decoding(tokens: int) -> Contest:
    """The sequences share out 64,000 keys, or 4,000 on the CPU, where the gather is slow."""
    return Workload(1, [(64_000 if on_gpu() else 4000) // tokens + 1] * tokens).contest()


CONTESTS = {
    "attention": decoding,
    "attention_8bit": partial(decoding, bits=8),
    "attention_long": long_decoding,
}
