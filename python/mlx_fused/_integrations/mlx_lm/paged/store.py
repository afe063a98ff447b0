"""Joins the bookkeeping, the pools and their order, for the layers that share their blocks."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import mlx.core as mx

from .blocks import BLOCK_SIZE
from .budget import Budget
from .indices import Append, Indices, layout_of
from .order import Order, tick
from .pools import Cost, Format, Pools, Shape
from .sequences import Advance, Batch, Ledger, Outcome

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


class Store:
    """The layers that have one window, one format and one dtype. Callers hold the lock."""

    def __init__(self, stores: Stores, window: int | None, format: Format | None) -> None:
        self.stores, self.budget, self.format = stores, stores.budget, format
        self.lock = self.budget.lock
        self.dtype: mx.Dtype | None = None  # That of its first keys.
        self.ledger = Ledger(window)
        self.pools = Pools(format, stores.is_lazy)
        self.order = Order(self.pools, self.lock, stores.is_lazy)
        self._key = "append", tick()  # In the memo of a batch.
        self._admitted: set[Shape] = set()
        self._moves: list[Append] = []  # No cache holds these, but its other layers will want them.
        self.expected = 0  # The blocks that will be in use once the present prompts have been run.
        self.budget.stores.add(self)
        self._price()

    @property
    def shapes(self) -> dict[int, Shape]:
        return self.stores.footprint.shapes.setdefault(self.ledger.window, {})

    def is_short(self, rows: int, tokens: int) -> bool:
        """A quick test for whether a step may need larger pools."""
        return self.ledger.allocator.used + rows * (tokens // BLOCK_SIZE + 2) > self.pools.capacity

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
        pools = self.pools.layers.get(layer) or self.pools.make(layer, keys, values)
        indices = self.order.leases.indices(append, self.ledger)
        self.pools.layers[layer], gathers = indices.native.append(
            *indices.unshared(pools), keys, values
        )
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
            self.budget.tidy(self)
            self.order.begin(append)
        append.layers.update(layers)
        return append

    def view(self, batch: Batch) -> Append:
        """An append that writes nothing."""
        self.check(batch)
        advance = Advance(batch, 0, [0] * len(batch.sequences), [], [], Outcome())
        return Append(advance, layout_of(batch, self.ledger.window))

    def indices(self, append: Append) -> Indices:
        return self.order.leases.indices(append, self.ledger)

    def blocks_in_use(self) -> int:
        self.order.leases.end_finished()
        return self.ledger.allocator.used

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
        self.pools.cost = Cost.of(self._priced.values(), self.format, dtype)

    def _plan(self, batch: Batch, rows: int, tokens: int, is_move: bool) -> Append:
        self.check(batch)
        self._moves = self._moves if is_move else []
        self.blocks_in_use()
        if self.is_short(rows, tokens):
            wanted = self.ledger.blocks_wanted(batch, rows, tokens)
            self.budget.require({self: wanted}, tokens >= PROMPT)
        window = self.ledger.window
        advance = self.ledger.advance(batch, rows, tokens, bool(window) and self.budget.is_kept())
        append = Append(advance, layout_of(batch, window and window - 1))
        batch.memo[self._key] = weakref.ref(append)
        self._moves += [append] * is_move
        return append
