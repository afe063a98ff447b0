"""The cache that mlx-lm sees. One class serves for one sequence or a batch, windowed or not."""

import copy
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import chain
from typing import Any, NoReturn

import mlx.core as mx
from mlx.utils import tree_flatten

from ...._extension import ext
from . import dense
from .indices import Append, layout_of, upload
from .pools import Format
from .sequences import Batch, Row, Sequence
from .store import Store


class _Unsaved:
    """save_prompt_cache refuses a state that holds this, before it writes, and prints it."""

    def __repr__(self) -> str:
        return "a paged cache has only a share of its pools; save what its to_dense() gives"


_UNSAVED = _Unsaved()

MIXED = (
    "A batch cannot have both paged caches and others, or those of two models or two calls of "
    "accelerate with different options"
)

_READ_ONLY = "The keys and values of a paged cache cannot be assigned"

# True while mlx-lm's LRUPromptCache asks whether a cache can be trimmed. It means by any amount.
MAY_TRIM_FAR = ContextVar("may_trim_far", default=False)


class PagedKVCache:
    """One layer's keys and values, in pools that all of a model's sequences share."""

    _has_no_arrays = True  # So a step need not search its attributes for the roots of its graph.

    def __init__(self, store: Store, layer: int, batch: Batch | None = None) -> None:
        self._store = store
        self._layer = layer
        self._batch = batch or store.ledger.batch([Sequence()])
        self._append: Append | None = None  # The one that made the batch, if one did.
        self._lent: dict[int, tuple[mx.array, mx.array]] = {}  # Each beside a second handle.

    # What a model uses.

    @property
    def offset(self) -> int | mx.array:
        batch = self._batch
        if not batch.is_ragged:
            return batch.sequences[0].length
        if "offset" not in batch.memo:
            batch.memo["offset"] = upload(batch.history(None))
        offset: mx.array = batch.memo["offset"].__copy__()  # A model may add to it in place.
        return offset

    def make_mask(
        self, N: int, window_size: int | None = None, return_array: bool = False
    ) -> mx.array | str | None:
        from mlx_lm.models.base import create_causal_mask

        own = self._store.ledger.window
        history, padding = layout_of(self._batch, own and own - 1)
        window = window_size or own
        if window and history + N <= window:
            window = None
        if padding is None and window is None and (N == 1 or not return_array):
            return None if N == 1 else "causal"
        mask: mx.array = create_causal_mask(N, history, window, left_padding=padding)
        return mask

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """Returns lazy gathers. Nothing evaluates them if our attention takes over."""
        if ext.is_tracing():
            raise ValueError(
                "[accelerate] A paged cache is written in place, so it cannot be updated inside "
                "mx.compile, mx.grad or another transform. Use cache.to_dense() there."
            )
        if self._lent:
            self._take_back()
        store = self._store
        if store.dtype is None or not keys.dtype == values.dtype == store.dtype:
            store, keys, values = self._store_for(keys, values)
        with store.lock:
            append, gathers = store.write(self._layer, self._batch, keys, values)
            self._store, self._batch, self._append = store, append.advance.batch, append
        return gathers

    def _store_for(self, keys: mx.array, values: mx.array) -> tuple[Store, mx.array, mx.array]:
        """As in mlx-lm's caches, a sequence's first keys decide the dtype of all its later ones."""
        store, dtype = self._store, self._store.dtype
        if dtype is None or self.empty():
            dtype = mx.result_type(keys, values)
            store = store.stores.get(store.ledger.window, store.format, dtype)
        return store, keys.astype(dtype), values.astype(dtype)

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        with self._store.lock:
            if self._store.order.is_this_threads():
                self._batch.check()
            else:
                self._store.check(self._batch)
            native = self._store.indices(self._append or self._store.view(self._batch)).native
            sizes = self._store.pools.sizes[self._layer]
            return native.gather(self._store.pools_of(self._layer), *sizes)

    @property
    def keys(self) -> mx.array | None:
        return self._lend(0)

    @keys.setter
    def keys(self, value: mx.array) -> None:
        self._depend_on(value)

    @property
    def values(self) -> mx.array | None:
        return self._lend(1)

    @values.setter
    def values(self, value: mx.array) -> None:
        self._depend_on(value)

    def _lend(self, side: int) -> mx.array | None:
        if self.empty():
            return None
        if side not in self._lent:
            x = self.keys_and_values()[side]
            self._lent[side] = x, x.__copy__()
        return self._lent[side][0]

    def _take_back(self) -> None:
        """In a stock cache, `cache.keys[...] = 0` takes effect. Here it would be lost."""
        lent, self._lent = self._lent, {}
        if not all(ext.is_same_array(*pair) for pair in lent.values()):
            raise ValueError(f"[accelerate] {_READ_ONLY}, but they were changed in place.")

    def _depend_on(self, value: object) -> None:
        """A pipelined model assigns mx.depends(cache.keys, ...), to keep its send alive.

        The pool takes that over, so whatever next reads or writes it runs the send too.
        """
        more = ext.dependencies_of_gather(value) if isinstance(value, mx.array) else None
        if more is None:
            raise ValueError(f"[accelerate] {_READ_ONLY}.")
        with self._store.lock:
            k_pool, v_pool = self._store.pools.layers[self._layer]
            k_pool = mx.depends(list(k_pool) if self._store.format else k_pool, more)
            self._store.pools.layers[self._layer] = k_pool, v_pool

    # What generation uses.

    @property
    def state(self) -> tuple[Any, ...]:
        """Evaluating it does the writes, and gathers nothing."""
        # An earlier step's writes have been started, and a later one's are not its own.
        order = self._store.order
        has_writes = any(order.has_just_written(one.outcome) for one in self._batch.sequences)
        return self._store.pools.layers.get(self._layer) if has_writes else None, _UNSAVED

    @property
    def meta_state(self) -> NoReturn:
        """mlx-lm 0.31 asks for this before it saves a state, which it does not check."""
        raise AttributeError(f"[accelerate] Model state is not serializable: {_UNSAVED}")

    @property
    def nbytes(self) -> int:
        """Of the blocks that it holds. Another cache that holds one of them counts it too."""
        batch, total = self._batch, 0
        if "blocks" not in batch.memo:
            kinds = batch.sequences, [one.recent for one in batch.sequences if one.recent]
            batch.memo["blocks"] = [len(set(chain(*(x.row.blocks for x in own)))) for own in kinds]
        for pools, blocks in zip(self._store.all_pools, batch.memo["blocks"], strict=False):
            arrays: Any = tree_flatten(pools.layers.get(self._layer, ()))
            total += blocks * sum(x.nbytes // len(x) for _, x in arrays)
        return total

    def size(self) -> int:
        return max(self._batch.history(self._store.ledger.window))

    def empty(self) -> bool:
        return not any(one.length for one in self._batch.sequences)

    def is_trimmable(self) -> bool:
        """mlx-lm does not say by how much. A window has its margin, and `trim` refuses more."""
        if not MAY_TRIM_FAR.get():
            return True
        return not any(one.start or one.first for one in self._batch.sequences)

    def trim(self, n: int) -> int:
        batch = self._batch
        n = min(n, max(batch.history(None)))
        if n < 0 or not self._store.ledger.can_trim(batch, n):
            raise ValueError(
                f"[accelerate] trim needs a count that is not negative, and leaves the keys of a "
                f"whole window, but got {n}."
            )
        if n:
            if ("trimmed", n) not in batch.memo:  # The other layers are about to ask the same.
                batch.memo["trimmed", n] = [one.trimmed(n) for one in batch.sequences]
            self._become(batch.memo["trimmed", n], batch.is_ragged)
        return n

    def to_dense(self) -> Any:
        """A copy as one of mlx-lm's own caches, dequantized. It shares nothing with this one."""
        self._take_back()
        with self._store.lock:
            self._store.check(self._batch)
            return dense.to_dense(self._store, self._layer, self._batch)

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> "PagedKVCache":
        """A copy in quantized pools. mlx-lm asks in every step, if it is given kv_bits itself."""
        wanted, store = Format.at_least(bits, group_size), self._store
        if store.format == wanted:
            return self
        if store.format:
            raise ValueError(
                f"[accelerate] The pools have kv_bits={store.format.bits} and kv_group_size="
                f"{store.format.group_size}, but mlx-lm was given {bits} and {group_size}."
            )
        wanted.check_head_sizes(*chain(*store.pools.sizes.values()))
        return self._moved_to(store.stores.get(store.ledger.window, wanted, store.dtype))

    def _moved_to(self, target: Store) -> "PagedKVCache":
        """A copy in pools of another format or dtype."""
        twin, batch = copy.copy(self), self._batch
        twin._store = target
        if self.empty():
            return twin
        with target.lock:
            self._store.check(batch)
            sides = dense.held_tokens(self._store, self._layer, batch.sequences)
            keys, values = (x.astype(target.dtype or x.dtype) for x in sides)
            # All layers start from one batch, and so go on sharing their blocks.
            starts = tuple(
                one._replace(row=Row(()), length=one.start, recent=None) for one in batch.sequences
            )
            empty = Batch(starts, True, tuple(one.held for one in batch.sequences))
            empty = batch.memo.setdefault("without keys", empty)
            filled = target.write(self._layer, empty, keys, values, is_move=True)[0].advance.batch
            twin._batch = target.ledger.batch(filled.sequences, batch.is_ragged, batch.quotas)
        return twin

    def __deepcopy__(self, memo: object) -> "PagedKVCache":
        self._take_back()
        return PagedKVCache(self._store, self._layer, self._batch)

    def __copy__(self) -> "PagedKVCache":
        return self.__deepcopy__(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.to_dense(),)

    # What batching uses. None of it moves a key, unless sequences of two dtypes meet.

    @classmethod
    def merge(cls, caches: list["PagedKVCache"]) -> "PagedKVCache":
        merged = copy.copy(caches[0])
        merged._join(caches)
        return merged

    def extend(self, other: "PagedKVCache") -> None:
        self._join([self, other])

    def filter(self, batch_indices: Iterable[int] | mx.array) -> None:
        sequences = self._batch.sequences
        self._become([sequences[int(index)] for index in batch_indices], True)

    def extract(self, idx: int) -> "PagedKVCache":
        ledger = self._store.ledger
        sequence = self._batch.sequences[idx].within(ledger.window)
        return PagedKVCache(self._store, self._layer, ledger.batch([sequence]))

    def prepare(
        self,
        *,
        left_padding: list[int] | None = None,
        lengths: list[int] | None = None,
        right_padding: list[int] | None = None,
    ) -> None:
        if left_padding and any(left_padding):
            raise ValueError(
                "[accelerate] A paged cache takes right_padding, but got left_padding."
            )
        if right_padding and any(right_padding):
            if lengths is None or len(lengths) != len(self._batch.sequences):
                raise ValueError(
                    f"[accelerate] right_padding needs the lengths of the "
                    f"{len(self._batch.sequences)} prompts, but got {lengths}."
                )
            self._become(self._batch.sequences, True, tuple(lengths))

    def finalize(self) -> None:
        if self._batch.quotas is not None:
            self._become(self._batch.sequences, True)

    def _become(
        self, sequences: Iterable[Sequence], is_ragged: bool, quotas: tuple[int, ...] | None = None
    ) -> None:
        self._take_back()
        self._batch = self._store.ledger.batch(sequences, is_ragged, quotas)
        self._append = None

    def _place(self) -> object:
        return self._store.stores, self._store.ledger.window, self._store.format, self._layer

    def _join(self, caches: list["PagedKVCache"]) -> None:
        for other in caches:
            if not isinstance(other, PagedKVCache):
                raise ValueError(f"[accelerate] {MIXED}, but got a {type(other).__name__}.")
            if other._place() != self._place():
                raise ValueError(f"[accelerate] {MIXED}.")
            other._take_back()
        if any(other._store is not self._store for other in caches):
            # The narrowest dtype wins, so that one float32 request does not widen all the others.
            in_use = [other._store for other in caches if not other.empty()] or [self._store]
            store = min(in_use, key=lambda one: one.dtype.size if one.dtype else 0)
            caches = [one if one._store is store else one._moved_to(store) for one in caches]
            self._store = store
        self._become([one for other in caches for one in other._batch.sequences], True)
