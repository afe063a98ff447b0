"""Copies a paged cache into one of mlx-lm's own."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from .sequences import Batch, Sequence
from .store import Store


def held_tokens(store: Store, layer: int, sequences: tuple[Sequence, ...], skipped: int = 0) -> Any:
    """Unquantized K and V, as [sequences, heads, tokens, size], and padded on the right."""
    numbers = [[block.number for block in one.row.blocks] for one in sequences]
    width, held = max(map(len, numbers)), max(one.held for one in sequences)
    table = mx.array([own + [0] * (width - len(own)) for own in numbers])

    def rows(pool: mx.array) -> mx.array:
        return mx.contiguous(pool[table].flatten(1, 2)[:, skipped:held].swapaxes(1, 2))

    sides = tree_map(rows, store.pools.layers[layer])
    if store.format:
        sides = [store.format.dequantize(side) for side in sides]
    mx.eval(sides)  # Before the blocks can be given to another sequence.
    return sides


def _unbatched(store: Store, layer: int, sequences: tuple[Sequence, ...]) -> Any:
    """Never a QuantizedKVCache, which mlx-lm cannot run with windows, sinks or MLA."""
    from mlx_lm.models.cache import KVCache, RotatingKVCache

    window, length = store.ledger.window, sequences[0].length
    cache = RotatingKVCache(window) if window else KVCache()
    if length:
        count = min(length, window or length)
        cache.keys, cache.values = held_tokens(store, layer, sequences, sequences[0].held - count)
        cache.offset = length
        if window:
            cache._idx = count
    return cache


def to_dense(store: Store, layer: int, batch: Batch) -> Any:
    if not batch.is_ragged:
        return _unbatched(store, layer, batch.sequences)
    caches = [_unbatched(store, layer, (one,)) for one in batch.sequences]
    return caches[0].merge(caches)
