"""One of vllm-metal's attention layers, from its projections to the input of its o_proj."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_fused import Rotary, locate_tokens, paged_attention, rope_pool_fused


@dataclass
class Layer:
    rotary: Rotary
    scale: float
    window: int = -1  # As vllm-metal writes none.
    q_norm: mx.array | None = None
    k_norm: mx.array | None = None
    has_v_norm: bool = False  # Gemma 4's, which has no weights.
    eps: float = 1e-6
    sinks: mx.array | None = None


def positions_of(offsets: list[int], cu_seqlens: list[int]) -> mx.array:
    """Once a step, from the fields of the paged context."""
    return locate_tokens(mx.array(offsets), mx.array(cu_seqlens), cu_seqlens[-1], block_size=1)[0]


def attend(
    layer: Layer,
    q: mx.array,
    kv: tuple[mx.array, mx.array] | None,
    caches: list[mx.array],
    positions: mx.array,
    meta: Any,
) -> tuple[mx.array, list[mx.array]]:
    """Returns the result, and the K and V caches to pass to `replace_layer_cache`.

    The arrays are [tokens, heads, head size]. `kv` is None in a layer that reuses the cache of
    another. `meta` is the kernel metadata of the layer's cache group.
    """
    # A cache may be wider than this layer's heads, and the table may count smaller blocks.
    size = q.shape[-1]
    pools = [x.reshape(-1, meta.block_size, *x.shape[2:])[..., :size] for x in caches]
    options: dict[str, Any] = {
        "rotary": layer.rotary,
        "q_norm": layer.q_norm,
        "norm_eps": layer.eps,
    }
    if kv is None:
        # With no KV heads, the op normalises and rotates Q alone.
        nothing = q[:, :0], q[:, :0], positions, meta.slot_mapping
        no_pools = [mx.zeros((1, 0, size), q.dtype) for _ in caches]
        q = rope_pool_fused(q, *nothing, *no_pools, **options)[0]
    else:
        k, v = kv
        v = mx.fast.rms_norm(v, None, layer.eps) if layer.has_v_norm else v
        q, _, *pools = rope_pool_fused(
            q, k, v, positions, meta.slot_mapping, *pools, k_norm=layer.k_norm, **options
        )
        caches = mx.depends(caches, pools)
    out = paged_attention(
        q,
        *pools,
        meta.seq_lens,
        meta.cu_seqlens_q,
        block_table=meta.block_tables,
        scale=layer.scale,
        window_size=None if layer.window < 0 else layer.window,
        sinks=layer.sinks,
    )
    return out, caches
