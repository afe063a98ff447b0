"""The ops of the RoPE family. The extension checks their arguments and builds the graph."""

from typing import Any, Literal

import mlx.core as mx

from .._extension import ext
from . import validation
from .rotary import Rotary, native_rotation
from .types import Pool, Stream


def rope_pool_fused(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    positions: mx.array,
    slots: mx.array,
    k_pool: Pool,
    v_pool: Pool,
    head_dim: int | None = None,
    num_qo_heads: int | None = None,
    num_kv_heads: int | None = None,
    rope_base: float | None = None,
    *,
    rotary: Rotary | None = None,
    q_norm: mx.array | None = None,
    k_norm: mx.array | None = None,
    norm_eps: float = 1e-6,
    layout: Literal["NHD", "HND"] = "NHD",
    validate: bool = False,
    stream: Stream = None,
) -> tuple[mx.array, mx.array, Any, Any]:
    """Rotate Q and K, and write K and V to their pools, in one launch.

    The pools are written **in place** when the result is evaluated. Go on with the pools that are
    returned: only they are ordered after the write.

    Args:
        q: ``[T, Hq, D]``, in float32, float16 or bfloat16. Every array may have any strides.
        k: ``[T, Hkv, D]``.
        v: ``[T, Hkv, Dv]``.
        positions: ``[T]``, or ``[axes, T]`` for a ``Rotary`` with ``axes``; int32, uint32 or
            int64. Negative positions rotate backwards.
        slots: ``[T]``, the pool row of each token. A negative slot, or one past the end, skips
            the write; the token is still rotated.
        k_pool: ``[slots, Hkv, D]`` or ``[blocks, block_size, Hkv, D]``, or the triple that
            ``mx.quantize`` makes of one (affine; 4 or 8 bits; groups of 32, 64 or 128).
        v_pool: The same, with ``Dv``.
        head_dim: Checked against the shapes if given, as are ``num_qo_heads`` and
            ``num_kv_heads``.
        rope_base: Short for ``rotary=Rotary(D, base=rope_base)``. Give one of the two.
        rotary: The rotation.
        q_norm: RMSNorm weights ``[D]``, applied to each head of ``q`` before the rotation.
        k_norm: The same for ``k``.
        norm_eps: The epsilon of both norms.
        layout: ``"HND"`` for pools of shape ``[blocks, Hkv, block_size, D]``.
        validate: Evaluate the index arrays now, and raise on a slot that is past the end or
            repeated, or on a position outside a cos/sin table. Not allowed inside a transform.
        stream: Where to run.

    Returns:
        ``(q_rot, k_rot, k_pool, v_pool)``. A quantized pool comes back as a tuple.

    Example:
        >>> q, k, v = mx.ones((2, 8, 64)), mx.ones((2, 2, 64)), mx.ones((2, 2, 64))
        >>> k_pool, v_pool = mx.zeros((16, 2, 64)), mx.zeros((16, 2, 64))
        >>> q, k, k_pool, v_pool = rope_pool_fused(
        ...     q, k, v, mx.array([0, 1]), mx.array([5, 9]), k_pool, v_pool, rope_base=1e4
        ... )
        >>> mx.array_equal(k_pool[9], k[1]).item()
        True
    """
    rotation = None if rotary is None else native_rotation("rope_pool_fused", rotary)
    # fmt: off
    outputs = ext.rope_pool_fused(
        q, k, v, positions, slots, k_pool, v_pool, head_dim, num_qo_heads, num_kv_heads,
        rope_base, rotation, q_norm, k_norm, norm_eps, layout, stream,
    )
    # fmt: on
    if validate:
        validation.listed_tokens(positions, slots, k_pool, layout, rotary)
    return outputs


def rope(
    a: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
    stream: Stream = None,
) -> mx.array:
    """Apply rotary positional encoding. Replaces ``mx.fast.rope``, and stays accurate far out.

    Works under ``mx.grad``, ``mx.jvp``, ``mx.vmap`` and ``mx.compile``. It evaluates nothing,
    unless ``dims``, ``base`` or ``scale`` is an array, which ``mx.fast.rope`` evaluates too.

    Args:
        a: ``[B, ..., T, D]``, with any strides.
        dims: How many features to rotate. The rest pass through.
        traditional: Pair adjacent features, instead of the two halves of ``dims``.
        base: Pair i has the angle ``position * scale / base ** (2 * i / dims)``.
        scale: Multiplies the positions.
        offset: The position of the first token: an int, a scalar array, or one for each of ``B``.
        freqs: ``[dims / 2]`` divisors to use instead, with ``base=None``.
        stream: Where to run.

    Example:
        >>> x = mx.ones((1, 8, 5, 64))
        >>> rope(x, 64, traditional=False, base=1e4, scale=1.0, offset=100).shape
        (1, 8, 5, 64)
    """
    return ext.rope(a, dims, traditional, base, scale, offset, freqs, stream)


def append_kv(
    k: mx.array,
    v: mx.array,
    k_cache: Pool,
    v_cache: Pool,
    seqlens: mx.array,
    cu_seqlens: mx.array,
    *,
    rotary: Rotary | None = None,
    block_table: mx.array | None = None,
    layout: Literal["NHD", "HND"] = "NHD",
    validate: bool = False,
    stream: Stream = None,
) -> tuple[Any, Any]:
    """Append a ragged batch of K and V to paged caches, **in place** and in one launch.

    Sequence b holds ``seqlens[b]`` tokens and gains rows ``cu_seqlens[b]`` to ``cu_seqlens[b + 1]``
    of ``k`` and ``v``. A token with no room, a negative block or no sequence is skipped.

    Args:
        k: ``[T, Hkv, D]``.
        v: ``[T, Hkv, Dv]``.
        k_cache: ``[blocks, block_size, Hkv, D]``, or the triple that ``mx.quantize`` makes of it.
        v_cache: The same, with ``Dv``.
        seqlens: ``[B]``.
        cu_seqlens: ``[B + 1]``, rising.
        rotary: Rotates ``k`` by each token's position before it is stored.
        block_table: ``[B, max_blocks]``. Position p of sequence b goes to block
            ``block_table[b, p // block_size]``. Without a table, sequence b has block b.
        layout: ``"HND"`` for caches of shape ``[blocks, Hkv, block_size, D]``.
        validate: Evaluate the index arrays now, and raise if a token would be lost.
        stream: Where to run.

    Returns:
        ``(k_cache, v_cache)``, which are ordered after the write.

    Example:
        >>> k_cache, v_cache = mx.zeros((2, 8, 1, 4)), mx.zeros((2, 8, 1, 4))
        >>> new = mx.ones((3, 1, 4))
        >>> k_cache, v_cache = append_kv(
        ...     new, new, k_cache, v_cache, mx.array([5, 0]), mx.array([0, 1, 3])
        ... )
        >>> v_cache[:, :, 0, 0].astype(mx.int32).tolist()
        [[0, 0, 0, 0, 0, 1, 0, 0], [1, 1, 0, 0, 0, 0, 0, 0]]
    """
    rotation = None if rotary is None else native_rotation("append_kv", rotary)
    caches = ext.append_kv(
        k, v, k_cache, v_cache, seqlens, cu_seqlens, rotation, block_table, layout, stream
    )
    if validate:
        validation.ragged_batch(
            k.shape[0], seqlens, cu_seqlens, block_table, k_cache, layout, rotary
        )
    return caches


def locate_tokens(
    seqlens: mx.array,
    cu_seqlens: mx.array,
    num_tokens: int,
    *,
    block_size: int,
    block_table: mx.array | None = None,
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """Find the position and the slot of each new token of a ragged batch, as ``append_kv`` does.

    Run it once a step, and pass the results to every layer's ``rope_pool_fused``.

    Returns:
        ``(positions, slots)``, both int32 ``[num_tokens]``. A token with no room, a negative block
        or no sequence has slot -1.

    Example:
        >>> table = mx.array([[7, 3], [5, -1]])
        >>> positions, slots = locate_tokens(
        ...     mx.array([3, 0]), mx.array([0, 2, 3]), 3, block_size=4, block_table=table
        ... )
        >>> positions.tolist(), slots.tolist()
        ([3, 4, 0], [31, 12, 20])
    """
    return ext.locate_tokens(seqlens, cu_seqlens, num_tokens, block_size, block_table, stream)
