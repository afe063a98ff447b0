"""Runs the sequences of a batch one at a time, where a model would get them wrong together."""

import copy
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import mlx.core as mx

from .cache import PagedKVCache

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_PLAIN = mx.array, int, float, str, type(None)

# A number of sequences that no model has as its number of heads, which could hide a wrong axis.
_ROWS = 11

# These take a batch without complaint, so only their results show that they cannot.
_WRONG_IN_BATCHES = {
    "mlx_lm.models.afm7": "it counts a sequence's padding in its positions",
    "mlx_lm.models.minimax_m3_vl": "it counts a sequence's padding in its blocks of keys",
}


class Batching(Enum):
    STOCK = auto()
    UNPADDED = auto()  # Beside recurrent layers, padded prompts run one at a time.
    ONE_AT_A_TIME = auto()  # The model's own code cannot take sequences of several lengths.


def caches_in(values: Iterable[Any]) -> list[Any]:
    """Whatever is neither plain data nor a container of caches is taken for a cache."""
    found = []
    for value in values:
        if type(value) is PagedKVCache:
            found.append(value)
        elif isinstance(value, list | tuple):
            found += caches_in(value)
        elif not isinstance(value, _PLAIN):
            inner = getattr(value, "caches", None)
            found += caches_in(inner) if isinstance(inner, list | tuple) else [value]
    return found


def raised(step: str, error: Exception) -> str:
    return f"{step} raised {type(error).__name__}: {error}".partition("\n")[0]


def why_no_batches(model: Any, used: Any, unused: Any) -> str | None:
    """Builds steps for a batch of two lengths, from a model's caches with and without tokens."""
    caches = caches_in([used])
    if PagedKVCache not in map(type, caches) or not all(hasattr(c, "merge") for c in caches):
        return None
    for name in {type(one).__module__ for one in model.modules()} & _WRONG_IN_BATCHES.keys():
        return _WRONG_IN_BATCHES[name]
    model(mx.zeros((1, 1), mx.int32), cache=unused)
    masks = []

    def make_mask(cache: PagedKVCache, *args: Any, **kwargs: Any) -> Any:
        masks.append(PagedKVCache.make_mask(cache, *args, **kwargs))
        return masks[-1]

    try:
        batch = [a.merge([a, *[b] * (_ROWS - 1)]) for a, b in zip(used, unused, strict=True)]
        for cache in caches_in(batch):
            if type(cache) is PagedKVCache:
                vars(cache)["make_mask"] = partial(make_mask, cache)
        for tokens in (1, 2):
            model(mx.zeros((_ROWS, tokens), mx.int32), cache=batch)
    except Exception as error:  # The report has it.
        return raised("a batch of several lengths", error)
    return None if masks else "it does not ask its cache for the mask that hides a batch's padding"


def is_recurrent(cache: Any) -> bool:
    return not hasattr(cache, "update_and_fetch")


def must_part(paged: list[PagedKVCache], others: list[Any], batching: Batching) -> bool:
    """Many of mlx-lm's recurrent layers take a prompt's padding into their state.

    And beside older sequences, a new one gets a state of zeros, which may differ from none.
    """
    if not paged:
        is_padded = any(getattr(cache, "lengths", None) is not None for cache in others)
        return is_padded and all(map(is_recurrent, others))
    batch = paged[0]._batch
    if batching is Batching.ONE_AT_A_TIME:
        return batch.is_ragged
    if not any(map(is_recurrent, others)):
        return False
    return batch.quotas is not None or len({one.length == 0 for one in batch.sequences}) > 1


def _row(cache: Any, index: int, is_new: bool) -> Any:
    """One sequence of a batch, in the same containers."""
    if isinstance(cache, list | tuple):
        return type(cache)(_row(one, index, is_new) for one in cache)
    if isinstance(cache, PagedKVCache):
        return cache.extract(index)
    if hasattr(cache, "caches"):
        return type(cache)(*_row(cache.caches, index, is_new))
    if not hasattr(type(cache), "is_trimmable"):
        return cache
    if not is_recurrent(cache):
        raise ValueError(
            f"[accelerate] This model's sequences have to run one at a time, which a batch with "
            f"both paged caches and a {type(cache).__name__} cannot. Give it one prompt at a time."
        )
    # Unlike extract, this also works before the first token.
    (one := copy.deepcopy(cache)).filter([index])
    one.finalize()
    if is_new and hasattr(one, "cache"):
        one.cache = [None] * len(one.cache)
    return one


def _rejoin(cache: Any, rows: Sequence[Any], quotas: list[int] | None) -> None:
    if isinstance(cache, PagedKVCache):
        joined = cache.merge(list(rows))
    else:
        joined = rows[0]
        for row in rows[1:]:
            joined.extend(row)
    cache.__dict__ = vars(joined)
    if quotas is not None:
        cache.prepare(lengths=quotas, right_padding=[1] * len(quotas))


def one_at_a_time(
    call: Call,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    paged: list[PagedKVCache],
    others: list[Any],
) -> Any:
    """Runs each sequence without its padding. The rows of the result that it lacks are zeros."""
    values = [*args[1:], *kwargs.values()]
    inputs = [x for x in values if isinstance(x, mx.array)]
    shape = inputs[0].shape[:2] if inputs else ()
    if len(shape) < 2 or any(x.shape[:2] != shape or x.ndim > 3 for x in inputs):
        raise ValueError(
            "[accelerate] This model's sequences have to run one at a time, so a batch must be "
            "given to the whole model, with no arrays but its tokens or their embeddings."
        )
    rows, tokens = shape
    quotas = paged[0]._batch.quotas if paged else others[0].lengths.tolist()
    counts = [tokens] * rows if quotas is None else [min(max(n, 0), tokens) for n in quotas]
    outputs, parted = {}, []
    for index, count in enumerate(counts):
        is_new = bool(paged) and paged[0]._batch.sequences[index].length == 0
        own = [
            x[index : index + 1, :count] if isinstance(x, mx.array) else _row(x, index, is_new)
            for x in values
        ]
        parted.append([c for c in caches_in(own) if hasattr(type(c), "is_trimmable")])
        if count:
            keywords = dict(zip(kwargs, own[len(args) - 1 :], strict=True))
            out = call((args[0], *own[: len(args) - 1]), keywords)
            outputs[index] = mx.pad(out, [(0, 0), (0, tokens - count), *[(0, 0)] * (out.ndim - 2)])
    left = None if quotas is None else [n - count for n, count in zip(quotas, counts, strict=True)]
    whole = [c for c in caches_in(values) if hasattr(type(c), "is_trimmable")]
    for cache, *own in zip(whole, *parted, strict=True):
        _rejoin(cache, own, left)
    zeros = mx.zeros_like(next(iter(outputs.values())))
    return mx.concatenate([outputs.get(index, zeros) for index in range(rows)])
