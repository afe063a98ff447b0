"""Copies a paged cache into one of mlx-lm's own."""

from typing import Any

import mlx.core as mx

from .indices import Append, Layout
from .sequences import Advance, Batch, Sequence
from .store import Store


def held_tokens(store: Store, layer: int, sequences: tuple[Sequence, ...], skipped: int = 0) -> Any:
    """Unquantized K and V, as [sequences, heads, tokens, size], and padded on the right."""
    longest, pools = max(one.held for one in sequences), store.pools_of(layer)

    def rows(one: Sequence) -> list[mx.array]:
        view = Append(
            Advance.of_nothing(Batch((one,), False, None)), Layout(one.held - skipped, None)
        )
        own = store.indices(view).native.gather(pools, *store.pools.sizes[layer])
        return [mx.pad(x, [(0, 0), (0, 0), (0, longest - one.held), (0, 0)]) for x in own]

    sides = [mx.concatenate(list(side)) for side in zip(*map(rows, sequences), strict=True)]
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
