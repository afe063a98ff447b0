"""Joins the bookkeeping, the pools and their order, for the layers that share their blocks."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from .blocks import BLOCK_SIZE, Block
from .budget import Budget
from .indices import FEW_TOKENS, Append, Indices, layout_of
from .order import Order, tick
from .pools import Cost, Format, Pools, Shape
from .sequences import Advance, Batch, Ledger, Sequence, blocks_wanted, steps_of

# It is given the format, the dtype, the heads and the head sizes of new pools, and may refuse them.
Admit = Callable[..., None]

# A step with this many tokens in a row is a prompt. It needs more memory for a while in any case.
PROMPT = 256


@dataclass
class Footprint:
    """What a model puts in its caches. A trial finds it out, so that room can be made in time."""

    shapes: dict[int | None, dict[int, Shape]] = field(default_factory=dict)  # By window and layer.
    dtype: mx.Dtype = mx.float16
    state_bytes: int = 0  # Of one sequence's recurrent layers.
    has_a_key_a_token: bool = True


class Stores:
    """All of one model's. Its caches own them, so each goes when its last cache does."""

    def __init__(self, admit: Admit, is_lazy: bool) -> None:
        self.admit, self.is_lazy = admit, is_lazy
        self.budget, self.footprint = Budget(), Footprint()
        self.tally = Counter(prompt_tokens=0, reused_tokens=0)  # Prefix caches add to it.
        self._stores: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()

    def get(self, window: int | None, format: Format | None, dtype: mx.Dtype | None) -> "Store":
        """Without a dtype, any will do."""
        with self.budget.lock:
            for store in self._stores.values():
                has_dtype = dtype is None or store.dtype is None or store.dtype == dtype
                if (store.ledger.window, store.format) == (window, format) and has_dtype:
                    return store
            store = self._stores[tick()] = Store(self, window, format)
            return store


class Shelf:
    """Pools with their bookkeeping, which is what a budget sizes."""

    def __init__(self, ledger: Ledger, pools: Pools, order: Order, budget: Budget) -> None:
        self.ledger, self.pools, self.order, self.budget = ledger, pools, order, budget
        self.expected = 0  # The blocks that will be in use once the present prompts have been run.
        budget.stores.add(self)

    def blocks_in_use(self) -> int:
        self.order.leases.end_finished()
        return self.ledger.allocator.used

    def is_short(self, rows: int, tokens: int) -> bool:
        """A quick test for whether a step may need larger pools."""
        return self.ledger.allocator.used + rows * (tokens // BLOCK_SIZE + 2) > self.pools.capacity


class Store(Shelf):
    """The layers that have one window, one format and one dtype. Callers hold the lock."""

    def __init__(self, stores: Stores, window: int | None, format: Format | None) -> None:
        self.stores, self.format, self.lock = stores, format, stores.budget.lock
        ledger, pools = (
            Ledger(window, bool(format and format.has_recent)),
            [Pools(format, stores.is_lazy)],
        )
        pools += [Pools(None, stores.is_lazy, is_recent=True)] if ledger.recent else []
        super().__init__(ledger, pools[0], Order(pools, self.lock, stores.is_lazy), stores.budget)
        self.recent = ledger.recent and Shelf(ledger.recent, pools[1], self.order, self.budget)
        self.all_pools = pools
        self.dtype: mx.Dtype | None = None  # That of its first keys.
        self._key = "append", tick()  # In the memo of a batch.
        self._admitted: set[Shape] = set()
        self._moves: list[Append] = []  # No cache holds these, but its other layers will want them.
        self._price()

    @property
    def shapes(self) -> dict[int, Shape]:
        return self.stores.footprint.shapes.setdefault(self.ledger.window, {})

    def is_short(self, rows: int, tokens: int) -> bool:
        return super().is_short(rows, tokens) or bool(
            self.recent and self.recent.is_short(rows, tokens)
        )

    def wanted(self, batch: Batch, rows: int, tokens: int) -> dict[Shelf, int]:
        """The blocks that a step would take."""
        steps = steps_of(batch, rows, tokens)
        wanted: dict[Shelf, int] = {self: blocks_wanted(steps)}
        if self.recent:
            wanted[self.recent] = blocks_wanted(one.recent_for(count) for one, count in steps)
        return wanted

    def blocks_of(self, sequence: Sequence) -> list[tuple[Shelf, Block]]:
        blocks: list[tuple[Shelf, Block]] = [(self, block) for block in sequence.row.blocks]
        if self.recent and sequence.recent:
            blocks += [(self.recent, block) for block in sequence.recent.row.blocks]
        return blocks

    def pools_of(self, layer: int) -> tuple[Any, ...]:
        """Those of K and V, and after them any recent ones."""
        own = self.pools.layers[layer]
        return own + self.recent.pools.layers[layer] if self.recent else own

    def set_pools(self, layer: int, pools: tuple[Any, ...]) -> None:
        self.pools.layers[layer] = pools[0], pools[1]
        if self.recent:
            self.recent.pools.layers[layer] = pools[2], pools[3]

    def write(
        self, layer: int, batch: Batch, keys: mx.array, values: mx.array, is_move: bool = False
    ) -> tuple[Append, tuple[mx.array, mx.array]]:
        """Appends a step's tokens to one layer's pools, and gathers all of its keys and values.

        A move fills the pools from another store's.
        """
        rows, _, tokens, _ = keys.shape
        if layer not in self.pools.layers:
            self._admit(layer, Shape(keys.shape[1], keys.shape[3], values.shape[3]), keys.dtype)
        append = self.begin([layer], batch, rows, tokens, is_move)
        pools: tuple[Any, ...] = ()
        for one in self.all_pools:
            pools += one.layers.get(layer) or one.make(layer, keys, values)
        indices = self.order.leases.indices(append, self.ledger)
        is_alone = indices.before is not None
        pools, gathers = indices.native.append(indices.unshared(pools), keys, values, is_alone)
        self.set_pools(layer, pools)
        if indices.before:
            # The recent pools keep only the end of a prompt, so it is shown its own keys as given.
            old_keys, old_values = indices.before.gather(pools, *self.pools.sizes[layer])
            gathers = mx.concatenate([old_keys, keys], 2), mx.concatenate([old_values, values], 2)
        return append, gathers

    def begin(
        self, layers: list[int], batch: Batch, rows: int, tokens: int, is_move: bool = False
    ) -> Append:
        """Finds a step's slots for layers that are about to write. Any pools may be resized."""
        known = batch.memo.get(self._key)
        append: Append | None = known and known()
        if (
            append is None
            or not append.layers.isdisjoint(layers)
            or append.shape != (rows, tokens)
            or append.advance.outcome.error
        ):
            append = self._plan(batch, rows, tokens, is_move)
        if not self.order.is_last(append):
            self.order.settle()
            self.tidy()
            self.order.begin(append)
        append.layers.update(layers)
        return append

    def tidy(self) -> None:
        self.budget.tidy(self)
        if self.recent:
            self.budget.tidy(self.recent)

    def view(self, batch: Batch) -> Append:
        """An append that writes nothing."""
        self.check(batch)
        return Append(Advance.of_nothing(batch), layout_of(batch, self.ledger.window))

    def indices(self, append: Append) -> Indices:
        return self.order.leases.indices(append, self.ledger)

    def check(self, batch: Batch) -> None:
        """Raises if a step that the batch rests on has failed."""
        self.order.settle()
        batch.check()

    def _admit(self, layer: int, shape: Shape, dtype: mx.Dtype) -> None:
        """A first token waits for this in every layer, so it does only what is new."""
        if shape not in self._admitted:
            if self.format:
                self.format.check_head_sizes(shape.key_size, shape.value_size)
            if not mx.issubdtype(dtype, mx.floating) or dtype == mx.float64:
                raise ValueError(
                    f"[accelerate] Pools hold float32, float16 or bfloat16, but got {dtype}."
                )
            self.stores.admit(self.format, dtype, *shape)
        elif self._priced.get(layer) == shape:
            return
        self.dtype, self.shapes[layer] = dtype, shape
        self._admitted.add(shape)
        cost = self.pools.cost
        self._price()
        if self.pools.cost != cost:
            self.budget.require({})

    def _price(self) -> None:
        dtype = self.dtype or self.stores.footprint.dtype
        self._priced = dict(self.shapes)  # A store of another dtype or format may add to those.
        for pools in self.all_pools:
            pools.cost = Cost.of(self._priced.values(), pools.format, dtype)

    def _plan(self, batch: Batch, rows: int, tokens: int, is_move: bool) -> Append:
        self.check(batch)
        self._moves = self._moves if is_move else []
        self.blocks_in_use()
        if self.is_short(rows, tokens):
            self.budget.require(self.wanted(batch, rows, tokens), tokens >= PROMPT)
        window = self.ledger.window
        advance = self.ledger.advance(batch, rows, tokens, bool(window) and self.budget.is_kept())
        append = Append(advance, layout_of(batch, window and window - 1))
        if self.recent and tokens > FEW_TOKENS:
            old = tuple(one.within(window) for one in batch.sequences)
            before = Batch(old * (rows // len(old)), batch.is_ragged, None)
            append.before = Append(Advance.of_nothing(before), append.layout)
        batch.memo[self._key] = weakref.ref(append)
        self._moves += [append] * is_move
        return append
