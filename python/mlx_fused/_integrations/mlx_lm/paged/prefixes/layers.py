"""Takes one sequence's caches apart into blocks and a state, and puts such caches together."""

import copy
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from .. import history
from ..batches import is_recurrent
from ..blocks import BLOCK_SIZE, blocks_for
from ..cache import PagedKVCache
from ..lists import leaves_of, map_caches
from ..sequences import Batch, Outcome, Row, Sequence, recent_until
from ..store import Store
from .tree import Blocks, Found, State


def can_be_shared(caches: Any) -> bool:
    """Whether some layers are paged, with one key for each token, and the rest are recurrent."""
    leaves = leaves_of(caches)
    paged = [one for one in leaves if type(one) is PagedKVCache]
    return (
        bool(paged)
        and all(one._store.stores.footprint.has_a_key_a_token for one in paged)
        and all(type(one) is PagedKVCache or is_recurrent(one) for one in leaves)
    )


def state_spacing(stores: list[Store]) -> int:
    """The tokens whose keys take as much memory as one recurrent state."""
    block = sum(store.pools.cost.total for store in stores)
    return stores[0].stores.footprint.state_bytes * BLOCK_SIZE // max(block, 1)


def _blocks_of(sequence: Sequence, length: int) -> Blocks:
    """Of its first `length` tokens. The caller takes over those that a window has passed."""
    blocks: Blocks = [None] * (sequence.start // BLOCK_SIZE)
    block = sequence.row.blocks[0]
    for index in reversed(range(len(blocks))):
        if (previous := block.previous) is None:
            break
        block.previous, blocks[index], block = None, previous, previous
    for block in sequence.row.blocks:
        block.previous = None
    blocks += sequence.row.blocks
    blank = blocks_for(sequence.first)
    blocks[:blank] = [None] * blank
    return blocks[: blocks_for(length)]


def _own_buffer(x: Any) -> Any:
    """A state may be a view of a whole batch's, or of a prompt's activations."""
    return mx.contiguous(x) if isinstance(x, mx.array) else x


class Parts:
    """Of caches that can be shared. It holds their blocks for as long as it lives."""

    def __init__(self, caches: Any) -> None:
        lanes: dict[tuple[Store, Batch], int] = {}
        self._recurrent: list[Any] = []

        def place(cache: Any) -> tuple[Any, ...] | None:
            if type(cache) is not PagedKVCache:
                self._recurrent.append(cache)
                return None
            store, lane = cache._store, None
            if len(cache._batch.sequences) != 1:
                raise ValueError(
                    f"[PrefixCache] It takes the caches of one sequence, but got a batch of "
                    f"{len(cache._batch.sequences)}."
                )
            if cache._layer in store.shapes:  # A model may leave a cache unused.
                lane = lanes.setdefault((store, cache._batch), len(lanes))
            return store, cache._layer, lane

        places = [place(cache) for cache in leaves_of(caches)]
        self.layout = Layout(map_caches(lambda _: None, caches), places, [s for s, _ in lanes])
        for store, batch in lanes:
            with store.lock:
                store.check(batch)
        self._sequences = [batch.sequences[0] for _, batch in lanes]
        self.lengths = [one.length for one in self._sequences]

    def lanes(self, length: int) -> list[Blocks]:
        return [_blocks_of(one, length) for one in self._sequences]

    def recent(self, length: int) -> dict[int, Sequence]:
        cut = (recent_until(one.recent, length) for one in self._sequences)
        return {lane: one for lane, one in enumerate(cut) if one}

    def state(self) -> State | None:
        if not self._recurrent:
            return None
        caches = [copy.copy(one) for one in self._recurrent]
        for cache in caches:
            cache.__dict__ = tree_map(_own_buffer, vars(cache))
            if history.of(cache):  # The budget has no room for earlier states.
                history.begin(cache, self.lengths[0])
        leaves: Any = tree_flatten([vars(cache) for cache in caches])
        arrays = [x for _, x in leaves if isinstance(x, mx.array)]
        mx.eval(arrays)
        return State(caches, sum(x.nbytes for x in arrays))


class Layout:
    """Which store, layer and lane each of a model's caches has. A recurrent one has None."""

    def __init__(self, containers: Any, places: list[Any], stores: list[Store]) -> None:
        self._containers, self.places = containers, places
        self.stores = stores  # One for each lane.

    def caches(self, found: Found) -> Any:
        batches, recent = [], found.node.recent_until(found.length)
        for lane, (store, (start, blocks)) in enumerate(zip(self.stores, found.lanes, strict=True)):
            sequence = Sequence(Row(blocks), start, found.length, Outcome(), 0, recent.get(lane))
            batches.append(store.ledger.batch([sequence.within(store.ledger.window)]))
        places, states = iter(self.places), iter(found.state.caches if found.state else ())

        def cache(_: None) -> Any:
            if not (place := next(places)):
                return copy.deepcopy(next(states))
            store, layer, lane = place
            return PagedKVCache(store, layer, None if lane is None else batches[lane])

        return map_caches(cache, self._containers)
