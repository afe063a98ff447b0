"""The cases of the router."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from .... import moe
from ...verify.arrays import LAYOUTS, Inputs, Mismatch, bits_of, check_bits, check_close
from ...verify.case import Named
from . import oracle

_VECTORS = "logit_bias", "bias", "expert_scale"


@dataclass(frozen=True)
class RouteCall:
    experts: int = 128
    top_k: int = 8
    options: dict[str, Any] = field(default_factory=dict)
    vectors: tuple[str, ...] = ()
    tokens: tuple[int, ...] = (3,)
    view: str = "contiguous"
    logits: tuple[float, ...] = ()  # Values to draw from, instead of a normal distribution.
    bias_mean: float = 0

    def __call__(self, dtype: mx.Dtype) -> None:
        rng, inputs = np.random.default_rng(7), Inputs(self.view)
        shape = *self.tokens, self.experts
        values = rng.choice(self.logits, shape) if self.logits else 2 * rng.standard_normal(shape)
        logits, exact_logits = inputs.add("logits", values, dtype)
        options, exact_options = dict(self.options), dict(self.options)
        for name, own in zip(_VECTORS, (dtype, mx.float32, mx.bfloat16), strict=True):
            if name in self.vectors:
                vector = self.bias_mean + rng.standard_normal(self.experts) / 4
                options[name], exact_options[name] = inputs.add(name, vector, own)

        outputs = moe.route(logits, self.top_k, **options)
        indices, weights = np.array(outputs[0]).astype(np.int64), bits_of(outputs[1])
        if (indices >= self.experts).any() or (np.diff(np.sort(indices)) == 0).any():
            raise Mismatch("the experts are not distinct and in range")
        with np.errstate(invalid="ignore"):
            scores, keys = oracle.scores_and_keys(exact_logits, exact_options)
            exact = oracle.weights(scores, indices, exact_options)
        best = oracle.best(keys, self.top_k)
        if (self.vectors or self.options) and not self.logits:  # Keys may differ by a rounding.
            ours, right = (np.take_along_axis(keys, one, -1) for one in (indices, best))
            if not np.allclose(ours, right, 1e-6, 1e-6, equal_nan=True):
                raise Mismatch("the experts are not the best ones, in their order")
        else:
            check_bits("the experts", indices, best)
        check_close("the weights", weights, mx.float32, exact, 5e-6 * np.abs(exact) + 1e-30)
        if logits.size and self.tokens:
            alone = moe.route(logits[-1], self.top_k, **options)
            for name, own_bits, all_bits in zip(
                ("experts", "weights"), alone, outputs, strict=True
            ):
                check_bits(f"the {name} of a token alone", bits_of(own_bits), bits_of(all_bits)[-1])
        inputs.check(outputs)


_DEEPSEEK = {"score": "sigmoid", "normalize": True, "scale": 2.5, "groups": 8, "top_groups": 4}


def _route() -> Named:
    yield "softmax before the choice", RouteCall()
    yield "softmax after the choice", RouteCall(32, 4, {"normalize": True}, ("logit_bias",))
    for experts, top_k in (
        (1, 1),
        (2, 1),
        (2, 2),
        (33, 33),
        (60, 4),
        (384, 8),
        (1000, 70),
        (2048, 2),
    ):
        yield f"{top_k} of {experts}", RouteCall(experts, top_k, {"normalize": True}, tokens=(2,))
    for score in ("softmax", "sigmoid", "sqrt_softplus"):
        options = {"score": score, "normalize": True, "eps": 0.25, "scale": -1.5}
        yield f"{score} with every vector", RouteCall(72, 6, options, _VECTORS)
        for name, logits in {
            "ties": (-1.0, -0.0, 0.0, 0.5),
            "equal logits": (3.0,),
            "far apart": (-60_000.0, -80.0, -20.0, 100.0, 60_000.0),
            "infinities": (-np.inf, -np.inf, 1.0, np.inf),
            "NaN": (np.nan, 1.0, 2.0, 3.0),
        }.items():
            yield f"{score} of {name}", RouteCall(40, 20, {"score": score}, logits=logits)
    yield "some experts ruled out", RouteCall(logits=(-np.inf, 0.0, 1.0))
    yield "groups", RouteCall(256, 8, _DEEPSEEK, ("bias",))
    yield "groups by their best", RouteCall(160, 6, {"groups": 8, "top_groups": 3, "group_top": 1})
    yield (
        "32 groups of two",
        RouteCall(64, 2, _DEEPSEEK | {"groups": 32, "top_groups": 1}, ("bias",)),
    )
    yield "all groups kept", RouteCall(24, 3, {"groups": 3})
    for name, more in (("stay out", {}), ("win with zero", {"dropped_score": 0.0})):
        yield f"dropped groups {name}", RouteCall(64, 8, _DEEPSEEK | more, ("bias",), bias_mean=-1)
    for tokens in ((), (0,), (2,) * 6):
        yield f"tokens {tokens}", RouteCall(12, 2, tokens=tokens, view="outer transposed")
    for view in LAYOUTS[::2]:
        yield f"inputs {view}", RouteCall(vectors=_VECTORS, tokens=(2, 2), view=view)


CASES = {"route": (_route,)}
