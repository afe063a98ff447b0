"""Matches what reaches a cache with what the norm and RoPE modules returned, and fuses it.

An mx.array is a mutable handle on a node of the graph, and models do change them in place. So a
note holds handles of its own, and arrays are compared by their nodes.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from .._extension import ext
from .._rotary import Rotary
from . import caches


class Obstacle(Exception):
    """Why this call has to run stock."""


class Norm(NamedTuple):
    source: mx.array
    weight: mx.array
    shift: float
    eps: float
    node: mx.array  # Keeps the result's identity from being reused.


class Rotation(NamedTuple):
    rotary: Rotary
    source: mx.array
    offset: int | mx.array
    result: mx.array  # The model's own handle.
    node: mx.array


class Notes:
    """What one call of an attention module has computed, by the identity of the result."""

    __slots__ = ("norms", "rotations")

    def __init__(self) -> None:
        self.norms: dict[int, Norm] = {}
        self.rotations: dict[int, Rotation] = {}

    def add_norm(
        self, x: mx.array, weight: mx.array, shift: float, eps: float, result: mx.array
    ) -> None:
        if result.dtype == x.dtype:
            note = Norm(ext.handle(x), weight, shift, eps, ext.handle(result))
            self.norms[ext.identity(result)] = note

    def add_rotation(self, rotary: Rotary, x: mx.array, offset: Any, result: mx.array) -> None:
        offset = ext.handle(offset) if isinstance(offset, mx.array) else offset
        note = Rotation(rotary, ext.handle(x), offset, result, ext.handle(result))
        self.rotations[ext.identity(result)] = note

    def before_norm(self, x: mx.array) -> tuple[mx.array, mx.array | None, float | None]:
        """The input, weight and eps of the norm that `x` came from, or `x` itself."""
        if not self.norms:
            return x, None, None
        if norm := self.norms.get(ext.identity(x)):
            source = norm.source
        elif norm := self.norms.get(ext.identity_before_head_swap(x)):
            source = norm.source.swapaxes(1, 2)
        else:
            return x, None, None
        return source, norm.shift + norm.weight if norm.shift else norm.weight, norm.eps


def _same_offset(a: int | mx.array, b: int | mx.array) -> bool:
    if isinstance(a, mx.array) and isinstance(b, mx.array):
        return ext.identity(a) == ext.identity(b)
    return isinstance(a, int) and isinstance(b, int) and a == b


def _query_of(notes: Notes, key: Rotation) -> Rotation:
    """The one other array that was rotated in the same way, and has not been changed since."""
    if len(notes.rotations) == 1:
        identity, query = notes.rotations.popitem()
        if (
            query.rotary is key.rotary
            and _same_offset(query.offset, key.offset)
            and ext.identity(query.result) == identity
        ):
            return query
    raise Obstacle(
        "it does not rotate its queries just as it does its keys, before the cache update"
    )


def fuse(notes: Notes, cache: Any, keys: mx.array, values: mx.array) -> Any:
    """Does what cache.update_and_fetch(keys, values) would, and gives the queries a new node."""
    key = notes.rotations.pop(ext.identity(keys), None)
    # MLA caches its rotated part as the values.
    swapped = key is None
    key = key or notes.rotations.pop(ext.identity(values), None)
    if key is None:
        raise Obstacle(
            "its keys change between RoPE and the cache"
            if notes.rotations
            else "it does not rotate its keys before the cache update"
        )
    query = _query_of(notes, key)
    length = keys.shape[-2]
    index = caches.next_index(cache, length)
    if index is None:
        raise Obstacle("its cache has to grow, or has a format that is not supported")

    q, q_norm, q_eps = notes.before_norm(query.source)
    k, k_norm, k_eps = notes.before_norm(key.source)
    if q_eps is not None and k_eps not in (None, q_eps):
        k, k_norm = key.source, None
    eps = (k_eps if q_eps is None else q_eps) or 0.0
    k_pool, v_pool = caches.writable_pools(cache, index)
    if swapped:
        k_pool, v_pool, values = v_pool, k_pool, keys
    try:
        q, k_pool, v_pool = ext.rope_cache(
            q, k, values, k_pool, v_pool, key.offset, index, key.rotary._native, q_norm, k_norm, eps
        )
    except (TypeError, ValueError) as error:
        raise Obstacle(f"the fused op refuses its arrays: {error}") from None
    ext.rebind(query.result, q)
    if swapped:
        k_pool, v_pool = v_pool, k_pool
    caches.commit(cache, k_pool, v_pool, index, length)
    return cache.keys_and_values()
