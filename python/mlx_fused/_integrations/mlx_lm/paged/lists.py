"""The containers in which mlx-lm keeps a model's caches."""

import copy
from collections.abc import Callable, Iterable
from typing import Any


class FewerThanLayers(list[Any]):
    """The caches of a model in which some layers use the keys of others, and so have none.

    Speculative decoding takes a model's caches and a draft's in one list, and splits that at the
    number of the model's layers. This list splits where the model's caches really end.
    """

    def __init__(self, caches: Iterable[Any], own: int, layers: int) -> None:
        super().__init__(caches)
        self.own, self.layers = own, layers

    def __getitem__(self, key: Any) -> Any:
        if key == slice(self.layers):
            key = slice(self.own)
        elif key == slice(self.layers, None):
            key = slice(self.own, None)
        return super().__getitem__(key)

    def __add__(self, other: list[Any]) -> "FewerThanLayers":
        return FewerThanLayers([*self, *other], self.own, self.layers)

    def __copy__(self) -> "FewerThanLayers":
        return FewerThanLayers(self, self.own, self.layers)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FewerThanLayers":
        return FewerThanLayers(copy.deepcopy(list(self), memo), self.own, self.layers)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def splittable(caches: Any, own: int, model: Any) -> Any:
    """The same caches, of which the first `own` are the model's."""
    layers = len(getattr(model, "layers", ()))
    return FewerThanLayers(caches, own, layers) if own < layers else caches


def map_caches(change: Callable[[Any], Any], caches: Any) -> Any:
    """The same containers, with each cache changed."""
    from mlx_lm.models.cache import CacheList

    if type(caches) is CacheList:
        return CacheList(*map_caches(change, caches.caches))
    if type(caches) not in (list, tuple, FewerThanLayers):
        return change(caches)
    changed = [map_caches(change, one) for one in caches]
    if type(caches) is FewerThanLayers:
        return FewerThanLayers(changed, caches.own, caches.layers)
    return type(caches)(changed)


def leaves_of(caches: Any) -> list[Any]:
    found: list[Any] = []
    map_caches(found.append, caches)
    return found
