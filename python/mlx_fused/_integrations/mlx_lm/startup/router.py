"""The use of the router's kernel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from .... import moe
from .use import DTYPES, Comparison, Race, Use, chained

# In the order of the kernel's numbers for them.
_SCORES: dict[str, Callable[[mx.array], mx.array]] = {
    "softmax": lambda x: mx.softmax(x, axis=-1, precise=True),
    "sigmoid": mx.sigmoid,
    "sqrt_softplus": lambda x: mx.sqrt(mx.logaddexp(x, 0)),
}
_VECTORS = "logit_bias", "bias", "expert_scale"
_LAYERS = 16


@dataclass(frozen=True)
class Route(Use):
    kernel = "route"
    experts: int
    top_k: int
    score: str
    groups: tuple[int, int, int]  # All, those that are kept, and the scores that rank one.
    vectors: tuple[mx.Dtype | None, ...]

    @classmethod
    def read(cls, *numbers: int) -> Use:
        dtype, experts, top_k, score, groups, kept, top, *codes = numbers
        vectors = tuple(DTYPES[code] for code in codes)
        return cls(DTYPES[dtype], experts, top_k, [*_SCORES][score], (groups, kept, top), vectors)

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"score": self.score, "normalize": True}
        options |= dict(zip(("groups", "top_groups", "group_top"), self.groups, strict=True))
        for seed, (name, dtype) in enumerate(zip(_VECTORS, self.vectors, strict=True), 1):
            if dtype is not None:
                spread = 1 / self.experts if name == "bias" else 0.25
                options[name] = (spread * (4 + self.normal(seed, self.experts))).astype(dtype)
        return options

    def stock(self, logits: mx.array, options: dict[str, Any]) -> tuple[mx.array, mx.array]:
        if "logit_bias" in options:
            logits = logits + options["logit_bias"]
        scores = _SCORES[self.score](logits)
        keys = scores + options["bias"] if "bias" in options else scores
        groups, kept, top = self.groups
        if kept < groups:
            keys = mx.unflatten(keys, -1, (groups, -1))
            ranks = mx.topk(keys, top, axis=-1).sum(-1, keepdims=True)
            worst = mx.argsort(ranks, axis=-2)[..., : groups - kept, :]
            keys = mx.put_along_axis(keys, worst, mx.array(-mx.inf), axis=-2).flatten(-2)
        indices = mx.argsort(-keys, axis=-1)[..., : self.top_k]
        weights = mx.take_along_axis(scores, indices, axis=-1)
        weights = weights / weights.sum(-1, keepdims=True)
        if "expert_scale" in options:
            weights = weights * options["expert_scale"][indices]
        return indices, weights

    def _spread(self, indices: mx.array, weights: mx.array) -> mx.array:
        """The weight of every expert, whatever the order of the chosen ones."""
        return ((indices[..., None] == mx.arange(self.experts)) * weights[..., None]).sum(-2)

    def comparisons(self) -> Iterator[Comparison]:
        logits, options = self.normal(0, 1, 3, self.experts), self.options()
        ours = moe.route(logits, self.top_k, **options)
        stock = self.stock(logits.astype(mx.float32), options)
        yield Comparison([self._spread(*ours)], [self._spread(*stock)])

    def race(self) -> Race:
        logits, options = self.normal(0, 1, 1, self.experts), self.options()
        mx.eval(logits, options)

        def step(route: Callable[[mx.array], tuple[mx.array, mx.array]]) -> Callable[[], Any]:
            return chained(lambda x, _: x + route(x)[1][..., :1].astype(x.dtype), logits, _LAYERS)

        ours = step(lambda x: moe.route(x, self.top_k, **options))
        shape = f"{self.top_k} of {self.experts} experts"
        return Race(shape, _LAYERS, ours, step(lambda x: self.stock(x, options)))
