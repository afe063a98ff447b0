"""Attention over pools, and the copying of their blocks."""

from collections.abc import Sequence
from typing import Any, Literal

import mlx.core as mx

from .._extension import ext
from . import validation
from .types import Pool, Stream


def paged_attention(
    q: mx.array,
    k_pool: Pool,
    v_pool: Pool,
    kv_lens: mx.array,
    cu_seqlens: mx.array | None = None,
    *,
    block_table: mx.array | None = None,
    qv: mx.array | None = None,
    scale: float | None = None,
    causal: bool = True,
    window_size: int | None = None,
    softcap: float | None = None,
    sinks: mx.array | None = None,
    kv_starts: mx.array | None = None,
    layout: Literal["NHD", "HND"] = "NHD",
    v_bits: int | None = None,
    v_group_size: int | None = None,
    return_lse: bool = False,
    validate: bool = False,
    stream: Stream = None,
) -> Any:
    """Attend to the keys and values in two pools, reading them where they lie.

    Decoding steps, speculative verification and prompts may share a call. A query that sees no
    key gives zeros.

    Args:
        q: ``[T, Hq, D]``, in float32, float16 or bfloat16. Every array may have any strides.
        k_pool: ``[slots, Hkv, D]`` or ``[blocks, block_size, Hkv, D]``, or the triple that
            ``mx.quantize`` makes of one. Query head h reads head ``h // (Hq // Hkv)``.
        v_pool: The same, with ``Dv``. It may overlap ``k_pool``.
        kv_lens: ``[B]``, the keys of each sequence, **its new tokens included**. Index arrays may
            be int32, uint32 or int64.
        cu_seqlens: ``[B + 1]``. Sequence b has the queries from ``cu_seqlens[b]`` up to
            ``cu_seqlens[b + 1]``. Without it, each sequence has one.
        block_table: ``[B, width]``. Key i of sequence b is at offset ``i % block_size`` of block
            ``block_table[b, i // block_size]``. A 3-D pool has blocks of one slot. Without a
            table, sequence b is block b of a 4-D pool.
        qv: ``[T, Hq, Dv]``, in the dtype of ``q``. With it a score is ``q . k + qv . v``, as in
            MLA whose rotary keys and latents lie in two pools.
        scale: Multiplies a score. The default is ``D ** -0.5``, or with ``qv``
            ``(D + Dv) ** -0.5``.
        causal: Query j of n has position ``p = kv_lens[b] - n + j``, and sees the keys up to p.
        window_size: It sees only the last this many of those. Needs ``causal``.
        softcap: A scaled score s becomes ``softcap * tanh(s / softcap)``.
        sinks: ``[Hq]``, in the dtype of ``q`` or float32: one more score for each head, neither
            scaled nor capped, whose value is zero.
        kv_starts: ``[B]``. Keys before this are not seen, as with left padding.
        layout: ``"HND"`` for pools of shape ``[blocks, Hkv, block_size, D]``.
        v_bits: The ``bits`` that ``v_pool`` was quantized with. Its shapes can fit two formats,
            so give this or ``v_group_size`` whenever ``Dv`` may differ from ``D``.
        v_group_size: The ``group_size`` that it was quantized with.
        return_lse: Also return the logarithm of the sum of ``exp(score)``, the sink included.
        validate: Evaluate the index arrays now. Raise if ``cu_seqlens`` falls or passes T, if a
            length is negative or passes the table, or if a visible key has no block in the pool.
            Not allowed inside a transform.
        stream: Where to run.

    Returns:
        ``out``, of shape ``[T, Hq, Dv]`` and the dtype of ``q``. With ``return_lse``, the pair of
        that and ``lse``, of shape ``[T, Hq]`` in float32.

    Example:
        >>> q, k_pool = mx.ones((1, 4, 8)), mx.ones((3, 2, 1, 8))
        >>> v_pool = mx.broadcast_to(mx.arange(6.0).reshape(3, 2, 1, 1), (3, 2, 1, 8))
        >>> out = paged_attention(q, k_pool, v_pool, mx.array([3]), block_table=mx.array([[2, 0]]))
        >>> round(out[0, 0, 0].item(), 3)  # The mean of slots 4, 5 and 0.
        3.0
    """
    # fmt: off
    result = ext.paged_attention(
        q, k_pool, v_pool, kv_lens, cu_seqlens, block_table, qv, scale, causal, window_size,
        softcap, sinks, kv_starts, layout, v_bits, v_group_size, return_lse, stream, None,
    )
    # fmt: on
    if validate:
        validation.attended_keys(
            q.shape[0], kv_lens, cu_seqlens, kv_starts, block_table, window_size, k_pool, layout
        )
    return result


def copy_blocks(
    pools: Sequence[Pool],
    sources: mx.array,
    targets: mx.array,
    *,
    validate: bool = False,
    stream: Stream = None,
) -> list[Any]:
    """In each pool, copy block ``sources[i]`` over block ``targets[i]``, bit for bit.

    The pools are written **in place** when a result is evaluated. Go on with the pools that are
    returned: only they are ordered after the copy.

    Args:
        pools: Arrays of any dtype whose first axis is the blocks, or triples of ``mx.quantize``.
        sources: ``[N]``; int32, uint32 or int64. A pair with an index that is negative or past a
            pool's end is skipped in that pool.
        targets: ``[N]``. One that is repeated, or is also a source, is left unspecified.
        validate: Evaluate the index arrays now, and raise on such a target or on an index past
            the end. Not allowed inside a transform.
        stream: Where to run.

    Returns:
        The pools, in the same order. A quantized pool comes back as a tuple.

    Example:
        >>> pool = mx.arange(6).reshape(3, 2)
        >>> (pool,) = copy_blocks([pool], mx.array([0]), mx.array([2]))
        >>> pool.tolist()
        [[0, 1], [2, 3], [0, 1]]
    """
    results = ext.copy_blocks(pools, sources, targets, stream)
    if validate:
        validation.copied_blocks(pools, sources, targets)
    return results
