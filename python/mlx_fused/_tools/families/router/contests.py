"""The contest of the router, for 8 of Qwen3.5-35B-A3B's 256 experts."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from .... import moe
from ...bench.timing import Chain, Contest

EXPERTS, TOP_K = 256, 8


def _stock(logits: mx.array) -> tuple[mx.array, mx.array]:
    indices = mx.argpartition(logits, -TOP_K, axis=-1)[..., -TOP_K:]
    return indices, mx.softmax(mx.take_along_axis(logits, indices, axis=-1), axis=-1, precise=True)


def route(tokens: int) -> Contest:
    chain = Chain(tokens * EXPERTS * 2)
    first = mx.random.normal((tokens, EXPERTS), mx.bfloat16)
    mx.eval(first)

    def step(layer: Callable[[mx.array], tuple[mx.array, mx.array]]) -> mx.array:
        logits = first
        for _ in range(chain.layers):
            # Each layer has to wait for the one before, at the same cost to every contender.
            weights = layer(logits)[1]
            logits = first + weights.max(-1, keepdims=True).astype(first.dtype)
        return logits

    ours = partial(moe.route, top_k=TOP_K, normalize=True)
    stock = {"eager": _stock, "compiled": mx.compile(_stock)}
    return Contest(chain, partial(step, ours), {n: partial(step, f) for n, f in stock.items()})


CONTESTS = {"route": route}
MOST_TOKENS = {"route": 128}
