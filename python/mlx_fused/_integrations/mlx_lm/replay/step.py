"""A step with paged caches as a function of arrays, and the bookkeeping around such a call."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import mlx.core as mx

from ...._extension import ext
from ..paged import history
from ..paged.cache import PagedKVCache
from ..paged.indices import upload
from ..paged.pools import Format
from ..paged.sequences import Batch
from ..paged.store import Store

MOST_TOKENS = 16  # Of a sequence, in a decoding or verifying step.
_FIRST_RANGE = 256


class Untraceable(Exception):
    """Its text says why a step runs as it does without replay."""


class Trace(NamedTuple):
    """The tape takes the step's arguments, the recurrent states, and then each lane's arrays.

    It gives the result, then the next states and any input of each recurrent layer, and the pools.
    """

    tape: ext.Tape
    layers: list[history.Layer | None]  # For each recurrent cache, if it keeps a history.


class Lane(NamedTuple):
    """The caches that share their pools, and so their slots."""

    store: Store
    batch: Batch
    caches: list[PagedKVCache]

    def pools(self) -> list[Any]:
        return [self.store.pools_of(cache._layer) for cache in self.caches]

    def offset(self) -> mx.array:
        """Where the model would get an int, this has no axis."""
        offset = self.caches[0].offset
        # The spare numbers keep it out of the host's memory, where CUDA has tiny arrays.
        return upload([offset, 0, 0])[0] if isinstance(offset, int) else offset


def flat(layers: list[Any], format: Format | None) -> list[mx.array]:
    """The arrays of some layers' pools."""
    if not format:
        return [pool for pools in layers for pool in pools]
    return [x for k, v, *recent in layers for x in (*k, *v, *recent)]


def next_pools(arrays: Iterator[mx.array], format: Format | None) -> tuple[Any, ...]:
    """Undoes `flat`, for one layer."""
    if not format:
        return next(arrays), next(arrays)
    return (
        tuple(islice(arrays, 3)),
        tuple(islice(arrays, 3)),
        *islice(arrays, 2 * format.has_recent),
    )


def _described(value: Any) -> Any:
    if isinstance(value, mx.array):
        return value.shape, value.dtype
    if value is None or type(value) in (bool, int, float, str):
        return type(value), value
    raise Untraceable(f"it is given a {type(value).__name__}, or keeps one in a cache")


class Step:
    """Of the call of a model that has at least one paged cache."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], caches: list[Any]) -> None:
        from mlx_lm.models.cache import ArraysCache

        self.args, self.kwargs, self.caches = args, kwargs, caches
        self.lanes: dict[Store, Lane] = {}
        self.recurrent: list[Any] = []
        self._places: list[Any] = []
        for cache in caches:
            if type(cache) is PagedKVCache:
                self._add_paged(cache)
            elif type(cache) is ArraysCache:
                self.recurrent.append(cache)
                self._places.append((history.of(cache) is None, *map(_described, cache.cache)))
            else:
                raise Untraceable(f"it has a {type(cache).__name__}, which is not paged")
        values = [*args[1:], *kwargs.values()]
        self.arrays = [one for one in values if isinstance(one, mx.array)]
        self._values = [
            len(one) if isinstance(one, list | tuple) else _described(one) for one in values
        ]

    def _add_paged(self, cache: PagedKVCache) -> None:
        store, batch = cache._store, cache._batch
        if (lane := self.lanes.get(store)) is None:
            lane = self.lanes[store] = Lane(store, batch, [])
        if batch is not lane.batch:
            raise Untraceable("its layers hold different tokens")
        if cache._lent:
            raise Untraceable("the keys or values of a cache were read after its last update")
        lane.caches.append(cache)
        self._places.append((cache._layer, store.ledger.window))

    def is_decoding(self) -> bool:
        """Whether it adds a few tokens to sequences that all have some, and to nothing else."""
        if not self.arrays or self.arrays[0].ndim < 2:
            return False
        rows, tokens = self.arrays[0].shape[:2]
        return (
            0 < tokens <= MOST_TOKENS
            and len(set(map(id, self.caches))) == len(self.caches)
            and all(c.lengths is None and c.left_padding is None for c in self.recurrent)
            and all(
                batch.quotas is None
                and len(batch.sequences) == rows
                and all(one.length for one in batch.sequences)
                for _, batch, _ in self.lanes.values()
            )
        )

    def ends(self) -> tuple[int, int]:
        """Of the range of lengths that its longest sequence is in. One is odd and one is even."""
        longest = max(one.length for lane in self.lanes.values() for one in lane.batch.sequences)
        last = max(1 << (longest - 1).bit_length(), _FIRST_RANGE)
        return last // 2 + 1 if last > _FIRST_RANGE else 1, last

    def key(self) -> tuple[Any, ...]:
        """With the model's contents, all that its graph can depend on."""
        lanes = [(s.format, s.dtype, batch.is_ragged) for s, batch, _ in self.lanes.values()]
        return self.ends(), *self.kwargs, *self._values, *lanes, *self._places

    def states(self) -> list[mx.array]:
        return [x for cache in self.recurrent for x in cache.cache if x is not None]

    def replay(self, trace: Trace, contents: ext.Contents) -> mx.array:
        rows, tokens = self.arrays[0].shape[:2]
        lanes, inputs = list(self.lanes.values()), [*self.arrays, *self.states()]
        # All begin before any is read, since one lane's new blocks can resize another's pools.
        appends = [
            store.begin([cache._layer for cache in caches], batch, rows, tokens)
            for store, batch, caches in lanes
        ]
        for lane, append in zip(lanes, appends, strict=True):
            indices = lane.store.indices(append)
            pools = flat([*map(indices.unshared, lane.pools())], lane.store.format)
            inputs += lane.offset(), *indices.native.arrays(), *pools
        outputs = iter(trace.tape.replay(inputs, contents))

        result = next(outputs)
        for cache, layer in zip(self.recurrent, trace.layers, strict=True):
            old, states = history.of(cache), tuple(cache.cache)
            cache.cache = [x if x is None else next(outputs) for x in states]
            if old and layer:
                history.add_step(cache, old, states, next(outputs), layer)
        for (store, _, caches), append in zip(lanes, appends, strict=True):
            for cache in caches:
                store.set_pools(cache._layer, next_pools(outputs, store.format))
                cache._batch, cache._append = append.advance.batch, append
        return result
