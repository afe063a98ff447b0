"""The uses of the RoPE kernel: a write to pools, and the same fused with norms and rotations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import mlx.core as mx

from ...._backends import Variant
from ...._extension import ext
from ...._ops.rotary import Rotary, native_rotation
from .blocks import PoolUse
from .use import DTYPES, CacheUse, Comparison, Race, Storage, dense_storages, error_of

# The plan gives a thread more heads as the tokens of a call grow, and each count is a variant.
_PLANS = [Variant(heads_per_thread=heads) for heads in (1, 2, 4)]

_BASE, _EPS = 1e4, 1e-6
_ROWS = 16  # Of each sequence in a dense cache, and of each block in a pool.
_FIRST_ROW = 5
_LAYERS = 16


class Call(NamedTuple):
    batch: int
    tokens: int
    offset: int | mx.array


def _calls() -> Iterator[tuple[Call, Variant]]:
    """One sequence has an int as its offset, and a batch an array."""
    return product([Call(1, 1, 300), Call(2, 3, mx.array([700, 7]))], _PLANS)


class Rotation(NamedTuple):
    """All of a rotation but its frequencies and the size of its gain, which are only data."""

    dims: int
    traditional: bool
    mscale: float = 1.0

    def native(self) -> ext.Rotary:
        rotary = Rotary(self.dims, base=_BASE, traditional=self.traditional, mscale=self.mscale)
        return native_rotation("accelerate", rotary)

    def written_out(self, x: mx.array, offset: int | mx.array) -> mx.array:
        """Without mx.fast.rope, which the user may have patched."""
        positions = mx.array(offset).reshape(-1, 1, 1, 1) + mx.arange(x.shape[2])[:, None]
        angles = positions * _BASE ** (-mx.arange(0, self.dims, 2) / self.dims)
        cos, sin = self.mscale * mx.cos(angles), self.mscale * mx.sin(angles)
        shape, axis = ((-1, 2), -1) if self.traditional else ((2, -1), -2)
        pairs = mx.unflatten(x[..., : self.dims], -1, shape)
        a, b = (half.squeeze(axis) for half in mx.split(pairs, 2, axis))
        rotated = mx.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
        return mx.concatenate([rotated, x[..., self.dims :]], -1)


def _normed(x: mx.array, weight: mx.array | None) -> mx.array:
    x = x.astype(mx.float32)
    return x if weight is None else x * mx.rsqrt(x.square().mean(-1, True) + _EPS) * weight


def _biased(x: mx.array, bias: mx.array | None) -> mx.array:
    return x if bias is None else x + bias.reshape(x.shape[1], 1, x.shape[3])


def _weight(use: CacheUse, seed: int, size: int, dtype: mx.Dtype | None) -> mx.array | None:
    return None if dtype is None else (1 + use.normal(seed, size) / 4).astype(dtype)


def _slots(call: Call) -> mx.array:
    """Sequence b goes to block b, so that a pool holds what a dense cache does."""
    return mx.arange(call.batch)[:, None] * _ROWS + _FIRST_ROW + mx.arange(call.tokens)


def _caches(use: CacheUse, like: list[mx.array]) -> list[Any]:
    """For K and for V, filled with other rows."""
    sides = [use.normal(7, *x.shape[:2], _ROWS, x.shape[3]) for x in like]
    paged = use.storage.paged
    return [use.storage.store(mx.contiguous(x.swapaxes(1, 2)) if paged else x) for x in sides]


def _unquantized(use: CacheUse) -> CacheUse:
    return replace(use, storage=Storage(paged=True))


def _recent(use: CacheUse, like: list[mx.array], call: Call) -> list[mx.array] | None:
    """Any recent pools, and their slots. Those are one row earlier than the others."""
    if not use.storage.has_recent:
        return None
    return [*_caches(_unquantized(use), like), _slots(call) - 1]


def _compare_caches(
    use: CacheUse, written: list[Any], new: list[mx.array], plan: Variant, first: int = _FIRST_ROW
) -> Iterator[Comparison]:
    """The new rows are in their places, and no other row has changed."""

    def rows(cache: Any) -> mx.array:
        return use.storage.load(cache).swapaxes(1, 2 if use.storage.paged else 1)

    if use.storage.has_recent:
        yield from _compare_caches(_unquantized(use), written[2:], new, plan, first - 1)
        own = ext.has_hadamard_in_values(new[0].shape[1], *(x.shape[3] for x in new))
        new = [use.storage.transformed(x) if side == own else x for side, x in enumerate(new)]
    expected, rounding = [rows(cache) for cache in _caches(use, new)], 0.0
    for side, x in zip(expected, new, strict=True):
        side[:, :, first : first + x.shape[2]] = x
        stored = use.storage.load(use.storage.store(x.astype(use.dtype)))
        rounding = max(rounding, 1.5 * error_of(stored, x) if use.storage.format else 0)
    yield Comparison([rows(cache) for cache in written[:2]], expected, plan, rounding)


class SlotWrite(PoolUse):
    """The write of a paged layer that is not fused."""

    kernel = "rope"

    def comparisons(self) -> Iterator[Comparison]:
        call = Call(2, 3, 0)
        k, v = (self.heads(i, 2, self.kv_heads, 3, size) for i, size in enumerate(self.sizes))
        for plan in _PLANS:
            keys, values = _caches(self, [k, v])
            written = ext.write_slots(k, v, keys, values, _slots(call), _recent(self, [k, v], call))
            yield from _compare_caches(self, written, [_normed(k, None), _normed(v, None)], plan)


@dataclass(frozen=True)
class FusedWrite(CacheUse):
    kernel = "rope"
    counts: tuple[int, int]  # The heads of Q, and of K and V.
    sizes: tuple[int, int]  # Those of a head of Q and K, and of V.
    rotation: Rotation
    is_biased: bool
    norms: tuple[mx.Dtype | None, ...]  # Of the weights for Q and for K.

    @classmethod
    def read_sizes(cls, dtype: mx.Dtype, storage: Storage, *numbers: int) -> CacheUse:
        q_heads, heads, size, v_size, dims, traditional, has_gain, is_biased, *norms = numbers
        rotation = Rotation(dims, bool(traditional), 1.25 if has_gain else 1.0)
        weights = tuple(DTYPES[code] for code in norms)
        return cls(
            dtype, storage, (q_heads, heads), (size, v_size), rotation, bool(is_biased), weights
        )

    def variants(self) -> Sequence[CacheUse]:
        return [self, *(replace(self, storage=one) for one in dense_storages(*self.sizes))]

    def _inputs(self, call: Call) -> list[mx.array]:
        (q_heads, heads), (size, v_size) = self.counts, self.sizes
        shapes = (q_heads, size), (heads, size), (heads, v_size)
        return [self.heads(i, call.batch, n, call.tokens, d) for i, (n, d) in enumerate(shapes)]

    def _weights(self) -> list[mx.array | None]:
        return [_weight(self, seed, self.sizes[0], dtype) for seed, dtype in enumerate(self.norms)]

    def _biases(self) -> list[mx.array | None]:
        widths = (x.shape[1] * x.shape[3] for x in self._inputs(Call(1, 1, 0)))
        return [self.normal(9, n) if self.is_biased and n else None for n in widths]

    def _kernel(
        self, call: Call, weights: list[mx.array | None], biases: list[mx.array | None]
    ) -> Callable[..., Any]:
        """It takes Q, K, V, the two caches and any recent ones, and returns Q and all caches."""
        rotary, slots = self.rotation.native(), _slots(call) if self.storage.paged else None
        rest: Any = call.offset, _FIRST_ROW, slots, rotary, *weights, _EPS, *biases
        return lambda *arrays: ext.rope_cache(*arrays[:5], *rest, *[arrays[5:] or None])

    def comparisons(self) -> Iterator[Comparison]:
        weights, biases = self._weights(), self._biases()
        for call, plan in _calls():
            q, k, v = self._inputs(call)
            caches = *_caches(self, [k, v]), *(_recent(self, [k, v], call) or ())
            q_ours, *written = self._kernel(call, weights, biases)(q, k, v, *caches)
            q, k, v = map(_biased, (q, k, v), biases)
            q, k = (
                self.rotation.written_out(_normed(x, weight), call.offset)
                for x, weight in zip((q, k), weights, strict=True)
            )
            yield Comparison([q_ours], [q], plan)
            yield from _compare_caches(self, written, [k, _normed(v, None)], plan)

    def race(self) -> Race:
        call = Call(1, 1, 300)
        first, k, v = self._inputs(call)
        weights, biases, slots = self._weights(), self._biases(), _slots(call)
        caches = [
            _caches(self, [k, v]) + (_recent(self, [k, v], call) or []) for _ in range(_LAYERS)
        ]
        mx.eval(first, v, biases, slots, caches)

        def stock(q: mx.array, k: mx.array, v: mx.array, *own: Any) -> Any:
            q, k, v = map(_biased, (q, k, v), biases)
            q, k = (self._stock(x, weight) for x, weight in zip((q, k), weights, strict=True))
            if self.storage.paged:
                return q, *ext.write_slots(k, v, own[0], own[1], slots, own[2:] or None)
            for side, new in zip(own, map(self.storage.store, (k, v)), strict=True):
                parts = zip(side, new, strict=True) if type(side) is tuple else [(side, new)]
                for part, rows in parts:
                    part[..., _FIRST_ROW : _FIRST_ROW + 1, :] = rows
            return q, *own

        def chain(layer: Callable[..., Any]) -> Any:
            q = first
            for own in caches:
                q, *written = layer(q, q[:, : self.counts[1]], v, *own)
                own[: len(written)] = written
                # The next layer waits for the write too, as it does for attention in a model.
                q = q + (own[0][1] if self.storage.format else own[0])[:1, :1, :1, :1]
            return q, caches

        shape = f"{self.counts[0]} and {self.counts[1]} heads of {self.sizes[0]}"
        return Race(
            shape,
            _LAYERS,
            partial(chain, self._kernel(call, weights, biases)),
            partial(chain, stock),
        )

    def _stock(self, x: mx.array, weight: mx.array | None) -> mx.array:
        if weight is not None:
            x = mx.fast.rms_norm(x, weight.astype(x.dtype), _EPS)
        dims, traditional, _ = self.rotation
        return mx.fast.rope(x, dims, traditional=traditional, base=_BASE, scale=1.0, offset=300)
