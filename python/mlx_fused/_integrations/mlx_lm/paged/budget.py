"""Keeps the pools, and the recurrent states that prefix caches hold, within kv_memory."""

import gc
import os
import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import mlx.core as mx
from mlx.utils import tree_flatten

if TYPE_CHECKING:
    from .store import Shelf

Blocks = Mapping["Shelf", int]

# Idle prefixes give way until this share of the budget is free, so that resizing stays rare.
_SLACK = 1 / 16


class Keeper(Protocol):
    """A prefix cache: it holds memory that no running sequence needs."""

    def state_bytes(self, budget: "Budget") -> int: ...

    def give_way(self, budget: "Budget") -> bool:
        """Drops a little. Returns False if it has nothing to drop."""


def device_memory() -> int:
    info = mx.device_info(mx.default_device())
    total = info.get("max_recommended_working_set_size") or info.get("total_memory")
    total = int(total or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    # Releases of MLX before 0.32.3 do not tell their limit.
    return min(total, getattr(mx, "get_memory_limit", lambda: 0)() or total)


def default_limit(weights: int) -> int:
    """A prompt's work gets a quarter of what the weights leave, or 2 GiB, but at most half."""
    memory = device_memory()
    free = memory - weights
    return max(min(free * 3 // 4, free - 2**31), free // 2, memory // 32)


def weight_bytes(model: Any) -> int:
    leaves: Any = tree_flatten(model.parameters())
    return sum(x.nbytes for _, x in leaves)


def in_bytes(count: int) -> str:
    return f"{count} bytes" + (f" ({count / 1e9:.2f} GB)" if count >= 1e7 else "")


def bytes_for(blocks: Blocks) -> int:
    """Of pools with these capacities, with the room that it takes to resize them."""
    total = sum(count * store.pools.cost.total for store, count in blocks.items())
    return total + max((n * store.pools.cost.largest for store, n in blocks.items()), default=0)


class Budget:
    """Its lock is that of all the pools that count against it. Callers hold it."""

    # Prefix caches that have not been given a cache yet, and so cannot know their model.
    newcomers: ClassVar[weakref.WeakSet[Keeper]] = weakref.WeakSet()

    def __init__(self, limit: int = 2**62) -> None:
        self.limit = limit
        self.lock = threading.RLock()
        self.stores: weakref.WeakSet[Shelf] = weakref.WeakSet()
        self.keepers: weakref.WeakSet[Keeper] = weakref.WeakSet()

    def set_limit(self, limit: int | None, weights: int) -> None:
        """The default also counts what else is in memory, such as another model."""
        with self.lock:
            others = mx.get_active_memory() - self.pool_bytes()
            self.limit = limit or default_limit(max(weights, others))
            self.make_room({})

    def is_kept(self) -> bool:
        """Whether a prefix cache may want the blocks that a window has passed."""
        return bool(self.keepers or self.newcomers)

    def state_bytes(self) -> int:
        return sum(keeper.state_bytes(self) for keeper in self.keepers)

    def pool_bytes(self) -> int:
        return sum(store.pools.nbytes for store in self.stores) + self.state_bytes()

    def used_bytes(self) -> int:
        pools = (store.blocks_in_use() * store.pools.cost.total for store in self.stores)
        return sum(pools) + self.state_bytes()

    def stats(self) -> dict[str, int]:
        with self.lock:
            sizes = self.pool_bytes(), self.used_bytes(), self.limit
        return dict(zip(("pool_bytes", "used_bytes", "limit_bytes"), sizes, strict=True))

    def needs(self, more: Blocks) -> dict["Shelf", int]:
        stores = [store for store in self.stores if store.pools.capacity or store in more]
        return {store: max(store.blocks_in_use() + more.get(store, 0), 1) for store in stores}

    def require(self, more: Blocks, is_prompt: bool = False) -> None:
        if not self.make_room(more, is_prompt=is_prompt):
            used, needed = self.used_bytes(), bytes_for(self.needs(more)) + self.state_bytes()
            raise MemoryError(
                f"[accelerate] With this step the cache needs {in_bytes(needed)}, but kv_memory is "
                f"{in_bytes(self.limit)}. Before it, the cache holds {in_bytes(used)}."
            )

    def make_room(self, more: Blocks, beside: int = 0, is_prompt: bool = False) -> bool:
        """Gives the pools that many more free blocks, and leaves `beside` bytes, if it can."""
        has_collected = False
        while True:
            needs, room = self.needs(more), self.limit - self.state_bytes() - beside
            capacities = {store: store.pools.capacity for store in needs}
            if bytes_for(capacities) <= room and all(needs[s] <= capacities[s] for s in needs):
                return True
            if bytes_for(needs) <= room * (1 - _SLACK):
                break
            if self._drop_something():
                continue
            if bytes_for(needs) <= room:
                break
            if has_collected:
                return False
            # Steps that are still running hold blocks, and so do caches that are garbage.
            has_collected = True
            gc.collect()
            for store in needs:
                store.order.settle()
            mx.synchronize()
        self._resize(self._share_out(needs, room), self.limit - room, is_prompt)
        return True

    def tidy(self, store: "Shelf") -> None:
        """Gives back the memory of pools that are mostly empty."""
        needed = max(store.ledger.allocator.used, store.expected)
        if store.pools.is_wasteful(needed):
            self._resize({store: store.pools.roomy(needed)}, self.state_bytes(), False)

    def _drop_something(self) -> bool:
        """First the blocks that running windows have passed, and then idle prefixes."""
        if any(store.ledger.allocator.unlink() for store in self.stores if store.ledger.window):
            return True
        return any(keeper.give_way(self) for keeper in list(self.keepers))

    def _share_out(self, needs: dict["Shelf", int], room: int) -> dict["Shelf", int]:
        wishes = {
            store: store.pools.roomy(max(count, store.expected)) for store, count in needs.items()
        }
        fewest_copies = {
            store: store.pools.capacity if needs[store] <= store.pools.capacity else wish
            for store, wish in wishes.items()
        }
        if bytes_for(fewest_copies) <= room:
            return fewest_copies
        # The next recurrent state should find room too, without another copy of the pools.
        spare = (room - bytes_for(needs)) // (1 if room == self.limit else 2)
        share = min(spare / max(bytes_for(wishes) - bytes_for(needs), 1), 1)
        return {store: n + int(share * (wishes[store] - n)) for store, n in needs.items()}

    def _resize(self, capacities: dict["Shelf", int], beside: int, is_prompt: bool) -> None:
        """Pools that shrink come first, since they make the room for the others."""
        for store in sorted(capacities, key=lambda one: capacities[one] > one.pools.capacity):
            pools, capacity = store.pools, capacities[store]
            if capacity != pools.capacity:
                store.order.settle()
                held = sum(one.pools.capacity * one.pools.cost.total for one in self.stores)
                held += max(capacity - pools.capacity, 0) * pools.cost.total
                # Copying all pools together is faster, but a server cares more about its peak.
                hurry = is_prompt and not self.keepers and held < self.limit // 4
                pools.resize(capacity, store.ledger.allocator, self.limit - beside - held, hurry)
