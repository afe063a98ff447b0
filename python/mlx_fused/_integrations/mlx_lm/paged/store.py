"""The pools of the layers that have one window, and the order of what is done to them."""

import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from ...._extension import ext
from ...._ops import copy_blocks
from .blocks import BLOCK_SIZE
from .leases import Leases
from .sequences import Advance, Batch, Ledger, Outcome
from .step import Indices, Step, layout_of, pack

# A pool gets an eighth more blocks than it needs, and at least this many more.
_SPARE_BLOCKS = 16

# Pools are resized an eighth at a time, so that old and new ones are never all there at once.
_SHARES = 8

# A step with this many tokens in a row is a prompt. It needs more memory for a while in any case.
_PROMPT = 256

# Pools that are a fifth empty shrink after this many steps. At three quarters they do at once.
_PATIENCE = 64

# How many seconds a thread waits for the step of another to finish.
_WAIT = 2.0

Pools = tuple[Any, Any]  # K and V, each an array or a quantized triple.


class Format(NamedTuple):
    bits: int
    group_size: int

    @classmethod
    def at_least(cls, bits: int, group_size: int) -> "Format":
        """Pools have 4 or 8 bits, so mlx-lm's other widths get the next of those."""
        if bits not in (2, 3, 4, 5, 6, 8) or group_size not in (32, 64, 128):
            raise ValueError(
                f"[accelerate] kv_bits must be 2, 3, 4, 5, 6 or 8, and kv_group_size 32, 64 or "
                f"128, but got {bits!r} and {group_size!r}."
            )
        return cls(4 if bits <= 4 else 8, group_size)

    def check_head_size(self, size: int) -> None:
        if size % self.group_size:
            raise ValueError(
                f"[accelerate] kv_group_size must divide the head size ({size}), "
                f"but got {self.group_size}."
            )

    def dequantize(self, triple: Any) -> mx.array:
        words, scales, biases = triple
        return mx.dequantize(words, scales, biases, self.group_size, self.bits)


class _Writer(NamedTuple):
    """The last step that was begun."""

    step: Callable[[], Step | None]
    outcome: Outcome
    thread: threading.Thread


def _roomy(blocks: int) -> int:
    return blocks + max(blocks // 8, _SPARE_BLOCKS)


def _resized(kept: int, capacity: int, x: mx.array) -> mx.array:
    # A free block may hold anything, and zeros would need a buffer of their own.
    spare = mx.broadcast_to(x[:1], (capacity - kept, *x.shape[1:]))
    return mx.concatenate([x[:kept], spare])


def _widened(x: mx.array, dtype: mx.Dtype) -> mx.array:
    """As after a prompt of float32 embeddings. Narrowing would depend on who came first."""
    if dtype != mx.float32:
        raise ValueError(
            f"[accelerate] The model's pools hold {dtype}, as its first keys were, but got "
            f"{x.dtype}. For new pools, drop all its caches, or call restore and then accelerate."
        )
    return x.astype(dtype)


class Store:
    """A layer's pools are made by its first write. With `is_lazy`, nothing is ever evaluated."""

    def __init__(
        self,
        window: int | None,
        format: Format | None,
        sibling: Callable[[Format], "Store"],
        is_lazy: bool = False,
    ) -> None:
        self.sibling = sibling  # Gives the model's store of the same window in another format.
        self.ledger = Ledger(window)
        self.format = format
        self.capacity = 0
        self.pools: dict[int, Pools] = {}
        self.sizes: dict[int, tuple[int, int]] = {}  # The head sizes of K and V.
        self._dtypes: dict[int, mx.Dtype] = {}
        self.lock = threading.RLock()
        self._is_lazy = is_lazy
        self._settled: dict[int, Pools] = {}  # The pools as they were before the last step.
        self._writer = _Writer(lambda: None, Outcome(), threading.current_thread())
        self._leases = Leases()
        self._idle_steps = 0

    def write(self, layer: int, batch: Batch, keys: mx.array, values: mx.array) -> Step:
        """Appends a step's tokens to one layer's pools. The caller holds the lock."""
        rows, _, tokens, _ = keys.shape
        known = batch.memo.get("step")
        step: Step | None = known and known()
        if (
            step is None
            or layer in step.layers
            or step.advance.tokens != tokens
            or len(step.advance.counts) != rows
        ):
            step = self._plan(batch, rows, tokens)
        if step is not self._writer.step():
            self._begin(step)
        step.layers.add(layer)
        pools = self.pools.get(layer) or self._make_pools(layer, keys, values)
        if keys.dtype != self._dtypes[layer]:
            keys, values = (_widened(x, self._dtypes[layer]) for x in (keys, values))
        indices = self.indices(step)
        if indices.copies:
            pools = tuple(copy_blocks(pools, *indices.copies))
        self.pools[layer] = indices.native.write(*pools, keys, values)
        return step

    def view(self, batch: Batch) -> Step:
        """A step that writes nothing."""
        self.check(batch)
        advance = Advance(batch, 0, [0] * len(batch.sequences), [], [], Outcome())
        return Step(advance, layout_of(batch, self.ledger.window))

    def indices(self, step: Step) -> Indices:
        if step.indices is None or step.indices.epoch != self.ledger.allocator.epoch:
            step.indices = pack(step.advance, step.layout, self.ledger)
            self._leases.add(step, step.indices.packed)
        return step.indices

    def geometries(self) -> list[tuple[mx.Dtype, int, tuple[int, int]]]:
        """The dtype, the number of heads and the head sizes of each layer's pools."""
        heads = {
            layer: (k[0] if self.format else k).shape[2] for layer, (k, _) in self.pools.items()
        }
        return [(self._dtypes[layer], count, self.sizes[layer]) for layer, count in heads.items()]

    def blocks_in_use(self) -> int:
        self._leases.end_finished()
        return self.ledger.allocator.used

    def is_this_threads(self) -> bool:
        return self._writer.thread is threading.current_thread()

    def check(self, batch: Batch) -> None:
        """Raises if a step that the batch rests on has failed."""
        self._settle()
        batch.check()

    def _plan(self, batch: Batch, rows: int, tokens: int) -> Step:
        self.check(batch)
        self.blocks_in_use()
        window = self.ledger.window
        step = Step(
            self.ledger.advance(batch, rows, tokens), layout_of(batch, window and window - 1)
        )
        batch.memo["step"] = weakref.ref(step)
        return step

    def _settle(self) -> None:
        """Starts the writes that are still only in the graph.

        Each write takes the pools from the one before. So a step that cannot be evaluated would
        fail every later one, whoever's it is, unless the pools go back to what they were.
        """
        if self._is_lazy:
            return
        if not self.is_this_threads():
            self._wait_for_other_threads()
        if ext.has_pending_writes(self.pools.values()):
            try:
                mx.async_eval(list(self.pools.values()))  # type: ignore[no-untyped-call]
            except Exception as error:  # The caches of that step raise it.
                self._give_up_step(f"{type(error).__name__}: {error}")
                self._undo_growth()

    def _wait_for_other_threads(self) -> None:
        """Two threads that evaluate graphs with the same pools could wait for each other."""
        deadline = time.monotonic() + _WAIT
        while self._busy_thread() and time.monotonic() < deadline:
            threading.Condition(self.lock).wait(0.001)
        # A step that raised leaves writes that its thread may never come back to.
        is_abandoned = not self._writer.step() and ext.has_pending_writes(self.pools.values())
        if is_abandoned:
            self._give_up_step(f"{self._writer.thread.name} not evaluating it")
        if thread := self._busy_thread():
            raise RuntimeError(
                f"[accelerate] One thread at a time can use a model's paged caches, but "
                f"{thread.name} has a step that it has not evaluated."
            )
        if is_abandoned:
            self._undo_growth()

    def _busy_thread(self) -> threading.Thread | None:
        """This only looks: MLX's CUDA build crashes if it waits for another thread's evaluation."""
        if thread := self._leases.busy_thread():
            return thread
        writer = self._writer.thread
        return writer if writer.is_alive() and ext.has_running_writes(self.pools.values()) else None

    def _give_up_step(self, why: str) -> None:
        self._writer.outcome.error = why
        self.pools = dict(self._settled)

    def _undo_growth(self) -> None:
        """Copies that a step took along may be on a stream that this thread cannot use."""
        self.pools = tree_map(ext.before_growth, self.pools)
        self._settled = dict(self.pools)
        self.capacity = min([self.capacity, *map(len, self._arrays())])

    def _arrays(self) -> list[mx.array]:
        leaves: Any = tree_flatten(list(self.pools.values()))
        return [x for _, x in leaves]

    def _begin(self, step: Step) -> None:
        self._settle()
        needed = 1 + max([block.number for block in step.advance.taken], default=0)
        used = self.ledger.allocator.used
        is_idle = self.capacity > max(_roomy(used) + _SPARE_BLOCKS, used + used // 4)
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        if needed > self.capacity:
            self._grow(_roomy(needed), step.advance.tokens)
        elif self._idle_steps > _PATIENCE or self.capacity > 4 * _roomy(used):
            self._shrink(used)
        self._settled = dict(self.pools)
        self._writer = _Writer(weakref.ref(step), step.advance.outcome, threading.current_thread())

    def _grow(self, capacity: int, tokens: int) -> None:
        """A prompt takes the copies along in its own graph, if memory is plentiful."""
        held = sum(x.nbytes for x in self._arrays())
        wanted = mx.get_active_memory() + held * capacity // max(self.capacity, 1)
        limit = getattr(mx, "get_memory_limit", lambda: 0)()  # Older releases do not tell it.
        if tokens >= _PROMPT and wanted <= limit // 2:
            mx.clear_cache()  # The pools before these.
            self.pools = tree_map(partial(_resized, self.capacity, capacity), self.pools)
            self.capacity = capacity
        else:
            self._resize(self.capacity, capacity)

    def _shrink(self, used: int) -> None:
        moves = self.ledger.allocator.plan_moves(used)
        if moves:
            sources, targets = (mx.array([pair[side].number for pair in moves]) for side in (0, 1))
            self._replace(lambda pools: tuple(copy_blocks(pools, sources, targets)))
            self.ledger.allocator.swap(moves)
        self._resize(used, _roomy(used))

    def _resize(self, kept: int, capacity: int) -> None:
        """Every pool gets a new buffer, so whatever still reads the old one is not disturbed."""
        self.capacity = kept  # What all pools have, should this fail half way.
        self._replace(partial(tree_map, partial(_resized, kept, capacity)))
        self.capacity, self._idle_steps = capacity, 0

    def _replace(self, change: Callable[[Pools], Pools]) -> None:
        layers = list(self.pools)
        for share in range(min(_SHARES, len(layers))):
            changed = {layer: change(self.pools[layer]) for layer in layers[share::_SHARES]}
            if not self._is_lazy:
                mx.eval(changed)
            self.pools.update(changed)
            self._settled = dict(self.pools)
            if not self._is_lazy:
                # MLX would keep the old buffers for arrays of their size, which never come.
                mx.synchronize()
                mx.clear_cache()

    def _make_pools(self, layer: int, keys: mx.array, values: mx.array) -> Pools:
        def pool(like: mx.array) -> Any:
            _, heads, _, size = like.shape
            shape = self.capacity, BLOCK_SIZE, heads
            if not self.format:
                return mx.zeros((*shape, size), like.dtype)
            bits, group_size = self.format
            self.format.check_head_size(size)
            scales, biases = (mx.zeros((*shape, size // group_size), like.dtype) for _ in range(2))
            return mx.zeros((*shape, size * bits // 32), mx.uint32), scales, biases

        self.sizes[layer] = keys.shape[3], values.shape[3]
        self._dtypes[layer] = keys.dtype
        return pool(keys), pool(values)
