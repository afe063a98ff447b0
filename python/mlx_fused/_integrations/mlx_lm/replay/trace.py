"""Runs a model's code on placeholders, with stand-ins for its caches, and records the graph."""

from typing import Any, NoReturn

import mlx.core as mx

from ...._extension import ext
from ..paged import history
from ..paged.batches import Call, raised
from ..paged.cache import PagedKVCache
from ..paged.lists import map_caches
from ..snapshot import undoer
from .step import Lane, Step, Trace, Untraceable, flat, next_pools


def _like(x: mx.array) -> mx.array:
    return ext.placeholder(x.shape, x.dtype)


class _Lane:
    """Placeholders for the arrays of a lane whose longest sequence has this length."""

    def __init__(self, lane: Lane, rows: int, tokens: int, length: int) -> None:
        store, is_ragged = lane.store, lane.batch.is_ragged
        self.shape, self.dtype, self.window = (rows, tokens), store.dtype, store.ledger.window
        self.shown = min(length, self.window - 1) if self.window else length
        self.offset = ext.placeholder((rows,) if is_ragged else (), mx.int32)
        self.padding = ext.placeholder((rows,), mx.int32) if is_ragged and rows > 1 else None
        shapes = (rows, tokens), (rows, 1), (rows,), (rows,), (rows + 1,)
        slots, table, lengths, shifts, starts = (ext.placeholder(one, mx.int32) for one in shapes)
        recent = [*map(_like, (slots, table, lengths, lengths, lengths))] if store.recent else []
        self.indices = ext.make_indices(
            slots, table, lengths, shifts, starts if tokens > 1 else None,
            self.padding, self.shown + tokens, self.window, None, recent,
        )  # fmt: skip
        self.format = store.format
        rest = iter(pools := [*map(_like, flat(lane.pools(), self.format))])
        self.caches = [_Cache(self, next_pools(rest, self.format)) for _ in lane.caches]
        indices = self.indices.arrays()
        self.inputs = [self.offset, *indices, *pools]
        # A later step may have a wider table, and pools of another size.
        tables = 2 if recent else 1
        self.free_axes = [-1, *[1] * tables, *[-1] * (len(indices) - tables), *[0] * len(pools)]

    def written(self) -> list[mx.array]:
        if not all(cache.is_written for cache in self.caches):
            raise Untraceable("a step leaves one of its caches out")
        return flat([cache.pools for cache in self.caches], self.format)


class _Cache(PagedKVCache):
    """It has what a model's layer uses. Whatever else would tell the length ends the trace."""

    def __init__(self, lane: _Lane, pools: Any) -> None:
        self._lane, self.pools, self.is_written = lane, pools, False
        self._lent = {}

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("_store", "_batch", "_layer", "_append"):
            raise Untraceable("it asks its cache for more than its offset, a mask and an update")
        raise AttributeError(name)

    @property
    def offset(self) -> mx.array:
        offset: mx.array = self._lane.offset.__copy__()
        return offset + self._lane.shape[1] if self.is_written else offset

    def empty(self) -> bool:
        return False

    def make_mask(
        self, N: int, window_size: int | None = None, return_array: bool = False
    ) -> mx.array | str | None:
        """As a paged cache's, but with its window even while that hides nothing."""
        from mlx_lm.models.base import create_causal_mask

        lane = self._lane
        if self.is_written:
            raise Untraceable("it asks for a mask after it has updated the cache")
        window = window_size or lane.window
        if window and lane.window and lane.window - 1 + N <= window:
            window = None
        if lane.padding is None and window is None and (N == 1 or not return_array):
            return None if N == 1 else "causal"
        mask: mx.array = create_causal_mask(N, lane.shown, window, left_padding=lane.padding)
        return mask

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        lane = self._lane
        if self.is_written or keys.shape[::2] != lane.shape or lane.dtype is None:
            raise Untraceable("it does not give its cache one key for each token")
        keys, values = keys.astype(lane.dtype), values.astype(lane.dtype)
        self.pools, gathers = lane.indices.append(self.pools, keys, values, False)
        self.is_written = True
        return gathers  # type: ignore[no-any-return]


def _recurrent_like(cache: Any) -> Any:
    twin = type(cache)(len(cache.cache))
    twin.cache = [x if x is None else _like(x) for x in cache.cache]
    return history.begin(twin) if history.of(cache) else twin


def _recurrent_outputs(real: Any, twin: Any) -> tuple[list[mx.array], history.Layer | None]:
    is_alike = [x is None for x in twin.cache] == [x is None for x in real.cache]
    if not is_alike or vars(twin).keys() != vars(real).keys():
        raise Untraceable("it changes what a recurrent layer's cache holds")
    outputs, own = [x for x in twin.cache if x is not None], history.of(twin)
    if not own or not own.stretches:
        return outputs, None
    (x,) = own.stretches[-1].inputs
    return [*outputs, x], own.layer


def _record(call: Call, step: Step, contents: ext.Contents, length: int) -> Trace:
    rows, tokens = step.arrays[0].shape[:2]
    lanes = [_Lane(lane, rows, tokens, length) for lane in step.lanes.values()]
    twins = {id(cache): _recurrent_like(cache) for cache in step.recurrent}
    states = [x for twin in twins.values() for x in twin.cache if x is not None]
    for real, lane in zip(step.lanes.values(), lanes, strict=True):
        twins |= zip(map(id, real.caches), lane.caches, strict=True)
    arrays: list[mx.array] = []

    def stand_in(value: Any) -> Any:
        if isinstance(value, mx.array):
            arrays.append(_like(value))
            return arrays[-1].__copy__()
        if isinstance(value, list | tuple):
            return map_caches(lambda cache: twins[id(cache)] if cache is not None else None, value)
        return value

    args = step.args[0], *map(stand_in, step.args[1:])
    kwargs = {name: stand_in(value) for name, value in step.kwargs.items()}
    # Second handles, since a layer may assign to a slice of its state.
    inputs = [*arrays, *(x.__copy__() for x in states)]
    free_axes = [-1] * len(inputs)

    outputs, layers = [call(args, kwargs)], []
    if not isinstance(outputs[0], mx.array):
        raise Untraceable(f"it returns a {type(outputs[0]).__name__}")
    for cache in step.recurrent:
        own, layer = _recurrent_outputs(cache, twins[id(cache)])
        outputs += own
        layers.append(layer)
    for lane in lanes:
        inputs, free_axes = inputs + lane.inputs, free_axes + lane.free_axes
        outputs += lane.written()
    try:
        return Trace(ext.Tape(outputs, inputs, free_axes, contents), layers)
    except ValueError as error:
        raise Untraceable(str(error)) from None


def trace(call: Call, step: Step) -> Trace:
    """For all lengths of the step's range. It changes neither the model nor the caches."""
    module, holders = step.args[0], list[Any]()
    contents = ext.Contents(module, holders)
    undo = undoer(holders)
    try:
        first, last = (_record(call, step, contents, length) for length in step.ends())
    except Untraceable:
        raise
    except Exception as error:  # If it is the model's own fault, the step itself raises it.
        if "without a primitive" in str(error) or "function transformations" in str(error):
            raise Untraceable("its Python reads the values of arrays") from None
        raise Untraceable(raised("a trace", error)) from None
    finally:
        if has_changed := ext.Contents(module).fingerprint != contents.fingerprint:
            undo()
    if has_changed:
        raise Untraceable("its code changes its own attributes")
    if not first.tape.is_same(last.tape):
        raise Untraceable("its graph depends on the length, between {} and {}".format(*step.ends()))
    return last
