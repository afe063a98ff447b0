"""Copies a paged cache into one of mlx-lm's own."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from .sequences import Batch, Sequence
from .store import Store


def _last_tokens(pool: mx.array, sequences: tuple[Sequence, ...], count: int) -> mx.array:
    """[sequences, heads, count, size], for sequences of one length."""
    table = mx.array([[block.number for block in one.row.blocks] for one in sequences])
    held = sequences[0].held
    return mx.contiguous(pool[table].flatten(1, 2)[:, held - count : held].swapaxes(1, 2))


def _unbatched(store: Store, layer: int, sequences: tuple[Sequence, ...], merged: bool) -> Any:
    from mlx_lm.models.cache import KVCache, QuantizedKVCache, RotatingKVCache

    window, format, length = store.ledger.window, store.format, sequences[0].length
    # mlx-lm has no quantized cache for a window or a batch.
    stays_quantized = format and not window and not merged
    cache = RotatingKVCache(window) if window else KVCache()
    if format and stays_quantized:
        cache = QuantizedKVCache(format.group_size, format.bits)
    if length:
        count = min(length, window or length)
        sides = tree_map(lambda pool: _last_tokens(pool, sequences, count), store.pools[layer])
        if format and not stays_quantized:
            sides = [format.dequantize(side) for side in sides]
        mx.eval(sides)  # Before the blocks can be given to another sequence.
        cache.keys, cache.values = sides
        cache.offset = length
        if window:
            cache._idx = count
    return cache


def to_dense(store: Store, layer: int, batch: Batch) -> Any:
    if not batch.is_ragged:
        return _unbatched(store, layer, batch.sequences, merged=False)
    caches = [_unbatched(store, layer, (one,), merged=True) for one in batch.sequences]
    return caches[0].merge(caches)
