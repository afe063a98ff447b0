"""The cache that mlx-lm sees. One class serves for one sequence or a batch, windowed or not."""

import copy
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, NoReturn

import mlx.core as mx
from mlx.utils import tree_flatten

from ...._extension import ext
from . import dense
from .sequences import Batch, Sequence
from .step import Step, layout_of, upload
from .store import Format, Store


class _Unsaved:
    """save_prompt_cache refuses a state that holds this, before it writes, and prints it."""

    def __repr__(self) -> str:
        return "a paged cache has only a share of its pools; save what its to_dense() gives"


_UNSAVED = _Unsaved()

_MIXED = (
    "A batch cannot have both paged caches and others, or those of two models or two calls of "
    "accelerate with different options"
)

_READ_ONLY = "The keys and values of a paged cache cannot be assigned"


def _tokens_to_trim() -> int | None:
    """The count that trim_prompt_cache was given, if it is what asks whether it can trim.

    Told no, it silently does nothing, and speculative decoding goes on with its rejected drafts.
    """
    from mlx_lm.models.cache import trim_prompt_cache

    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not trim_prompt_cache.__code__:
        frame = frame.f_back
    return int(frame.f_locals["num_tokens"]) if frame else None


class PagedKVCache:
    """One layer's keys and values, in pools that all of a model's sequences share."""

    def __init__(self, store: Store, layer: int, batch: Batch | None = None) -> None:
        self._store = store
        self._layer = layer
        self._batch = batch or store.ledger.batch([Sequence()])
        self._step: Step | None = None  # The one that made the batch, if a step did.
        self._dependencies: list[mx.array] | None = None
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
        with self._store.lock:
            step = self._store.write(self._layer, self._batch, keys, values)
            self._batch, self._step, self._dependencies = step.advance.batch, step, None
            return self._gather(step)

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        with self._store.lock:
            if self._store.is_this_threads():
                self._batch.check()
            else:
                self._store.check(self._batch)
            return self._gather(self._step or self._store.view(self._batch))

    def _gather(self, step: Step) -> tuple[mx.array, mx.array]:
        store = self._store
        native = store.indices(step).native
        (k_pool, v_pool), (k_size, v_size) = store.pools[self._layer], store.sizes[self._layer]
        return native.gather(k_pool, k_size), native.gather(v_pool, v_size)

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
        """Models assign mx.depends(cache.keys, ...), so that evaluating the state runs more."""
        more = ext.dependencies_of_gather(value) if isinstance(value, mx.array) else None
        if more is None:
            raise ValueError(f"[accelerate] {_READ_ONLY}.")
        self._dependencies = [*(self._dependencies or ()), *more]

    # What generation uses.

    @property
    def state(self) -> tuple[Any, ...]:
        """Evaluating it does the writes, and gathers nothing."""
        with self._store.lock:
            # Another thread has the pools only once this one's writes are done.
            has_writes = self._step and self._store.is_this_threads()
            pools = self._store.pools.get(self._layer) if has_writes else None
            return pools, self._dependencies, _UNSAVED

    @property
    def meta_state(self) -> NoReturn:
        """mlx-lm 0.31 asks for this before it saves a state, which it does not check."""
        raise AttributeError(f"[accelerate] Model state is not serializable: {_UNSAVED}")

    @property
    def nbytes(self) -> int:
        """Of the blocks that it holds. Each holder of a shared block counts it."""
        pools: Any = tree_flatten(self._store.pools.get(self._layer, ()))
        blocks = sum(len(one.row.blocks) for one in self._batch.sequences)
        return blocks * sum(x.nbytes // len(x) for _, x in pools)

    def size(self) -> int:
        return max(self._batch.history(self._store.ledger.window))

    def empty(self) -> bool:
        return not any(one.length for one in self._batch.sequences)

    def is_trimmable(self) -> bool:
        if not any(one.start for one in self._batch.sequences):
            return True
        tokens = _tokens_to_trim()
        return tokens is not None and self._store.ledger.can_trim(self._batch, tokens)

    def trim(self, n: int) -> int:
        batch = self._batch
        n = min(n, max(batch.history(None)))
        if n < 0 or not self._store.ledger.can_trim(batch, n):
            raise ValueError(
                f"[accelerate] trim needs a count that is not negative, and leaves the keys of a "
                f"whole window, but got {n}."
            )
        if n:
            self._become([one.trimmed(n) for one in batch.sequences], batch.is_ragged)
        return n

    def to_dense(self) -> Any:
        """A copy as one of mlx-lm's own caches, dequantized. It shares nothing with this one."""
        self._take_back()
        with self._store.lock:
            self._store.check(self._batch)
            return dense.to_dense(self._store, self._layer, self._batch)

    def to_quantized(self, group_size: int = 64, bits: int = 4) -> "PagedKVCache":
        """A copy in quantized pools. mlx-lm asks in every step, if it is given kv_bits itself."""
        wanted, store, batch = Format.at_least(bits, group_size), self._store, self._batch
        if store.format == wanted:
            return self
        if store.format:
            raise ValueError(
                f"[accelerate] The pools have kv_bits={store.format.bits} and kv_group_size="
                f"{store.format.group_size}, but mlx-lm was given {bits} and {group_size}."
            )
        if batch.is_ragged:
            raise ValueError("[accelerate] Quantize paged caches before they join a batch.")
        self._take_back()
        for size in (size for sizes in store.sizes.values() for size in sizes):
            wanted.check_head_size(size)
        # All layers start from one batch, and so go on sharing their blocks.
        start, held = batch.sequences[0].start, batch.sequences[0].held
        empty = Batch((Sequence(start=start, length=start),) * len(batch.sequences), False, None)
        twin = PagedKVCache(store.sibling(wanted), self._layer)
        if held:
            with store.lock:
                store.check(batch)
                sides = dense.last_tokens(store, self._layer, batch.sequences, held)
            twin._batch = batch.memo.setdefault(f"before {wanted}", empty)
            twin.update_and_fetch(*sides)
        twin._dependencies = self._dependencies
        return twin

    def __deepcopy__(self, memo: object) -> "PagedKVCache":
        self._take_back()
        return PagedKVCache(self._store, self._layer, self._batch)

    def __copy__(self) -> "PagedKVCache":
        return self.__deepcopy__(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.to_dense(),)

    # What batching uses. None of it moves a key.

    @classmethod
    def merge(cls, caches: list["PagedKVCache"]) -> "PagedKVCache":
        merged = copy.copy(caches[0])
        merged._become([one for cache in caches for one in merged._sequences_of(cache)], True)
        return merged

    def extend(self, other: "PagedKVCache") -> None:
        self._become((*self._batch.sequences, *self._sequences_of(other)), True)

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
        self._batch, self._step = self._store.ledger.batch(sequences, is_ragged, quotas), None

    def _sequences_of(self, other: object) -> tuple[Sequence, ...]:
        if not isinstance(other, PagedKVCache):
            raise ValueError(f"[accelerate] {_MIXED}, but got a {type(other).__name__}.")
        if other._store is not self._store or other._layer != self._layer:
            raise ValueError(f"[accelerate] {_MIXED}.")
        other._take_back()
        return other._batch.sequences

    @property
    def _idx(self) -> NoReturn:
        """What mlx-lm's own batches ask of a cache that joins them."""
        raise AttributeError(f"[accelerate] {_MIXED}. Use cache.to_dense().")

    left_padding = max_size = _temporal_order = _idx
