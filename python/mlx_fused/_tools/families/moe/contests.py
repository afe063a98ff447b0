"""Contests for the epilogue, with the experts of Qwen3-30B-A3B."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from .... import moe
from ...._ops import add_rms_norm
from ...bench.timing import Chain, Contest, normal

EXPERTS, WIDTH, EXPERT_WIDTH, EPS = 8, 2048, 768, 1e-6
DTYPE = mx.bfloat16


def _multiply_and_sum(experts: mx.array, weights: mx.array) -> mx.array:
    return (experts * weights[..., None]).sum(-2)


def _matmul(experts: mx.array, weights: mx.array) -> mx.array:
    return (weights[..., None, :] @ experts).squeeze(-2)


def weighted_sum_rms_norm(tokens: int) -> Contest:
    chain = Chain(tokens * WIDTH * DTYPE.size * (EXPERTS + 3))
    inputs = [
        (normal(tokens, EXPERTS, WIDTH, dtype=DTYPE), normal(tokens, EXPERTS, dtype=DTYPE))
        for _ in range(chain.sets)
    ]
    first, gain = normal(tokens, WIDTH, dtype=DTYPE), normal(WIDTH, dtype=DTYPE)

    def stock(combine: Callable[[mx.array, mx.array], mx.array]) -> Callable[..., Any]:
        def layer(
            experts: mx.array, weights: mx.array, x: mx.array, gain: mx.array, eps: float
        ) -> Any:
            x = x + combine(experts, weights)
            return x, mx.fast.rms_norm(x, gain, eps)

        return layer

    def step(layer: Callable[..., Any]) -> mx.array:
        x = first
        for index in range(chain.layers):
            experts, weights = inputs[index % len(inputs)]
            x = layer(experts, weights, x, gain, EPS)[1]
        return x

    return Contest(
        chain,
        partial(step, moe.weighted_sum_rms_norm),
        {
            "eager": partial(step, stock(_multiply_and_sum)),
            "compiled": partial(step, mx.compile(stock(_multiply_and_sum))),
            "matmul": partial(step, stock(_matmul)),
        },
    )


def silu_mul(tokens: int) -> Contest:
    chain = Chain(tokens * EXPERTS * EXPERT_WIDTH * DTYPE.size * 3)
    gates = [normal(tokens, EXPERTS, EXPERT_WIDTH, dtype=DTYPE) for _ in range(chain.sets)]

    def step(layer: Callable[[mx.array, mx.array], mx.array]) -> mx.array:
        x = gates[-1]
        for index in range(chain.layers):
            x = layer(gates[index % len(gates)], x)
        return x

    # What mlx-lm calls swiglu.
    swiglu = mx.compile(lambda gate, up: gate * mx.sigmoid(gate) * up, shapeless=True)
    return Contest(chain, partial(step, moe.silu_mul), {"compiled": partial(step, swiglu)})


def add_and_norm(tokens: int) -> Contest:
    chain = Chain(tokens * WIDTH * DTYPE.size * 4)
    first, gain = [normal(tokens, WIDTH, dtype=DTYPE) for _ in "xr"], normal(WIDTH, dtype=DTYPE)

    def stock(x: mx.array, residual: mx.array, gain: mx.array, eps: float) -> Any:
        total = x + residual
        return total, mx.fast.rms_norm(total, gain, eps)

    def step(layer: Callable[..., Any]) -> Any:
        residual, x = first
        for _ in range(chain.layers):
            residual, x = layer(x, residual, gain, EPS)
        return residual, x

    return Contest(chain, partial(step, add_rms_norm), {"eager": partial(step, stock)})


CONTESTS = {
    "weighted_sum_rms_norm": weighted_sum_rms_norm,
    "silu_mul": silu_mul,
    "add_rms_norm": add_and_norm,
}
