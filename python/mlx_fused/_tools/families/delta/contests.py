"""The contest of the gated delta step, with Qwen3.5-35B-A3B's heads and one token a sequence."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from ...._integrations.mlx_lm.startup.delta import GatedDelta
from ...._ops import gated_delta_step
from ...bench.timing import Chain, Contest

QWEN = GatedDelta(mx.bfloat16, (16, 32), (128, 128), 4, False, False, False, False)


def step(sequences: int, tokens: int = 1) -> Contest:
    x = QWEN.inputs(sequences, tokens)
    chain = Chain(2 * x["state"].nbytes)
    states = [x["state"] + index for index in range(chain.sets)]
    mx.eval(x, states)

    def run(layer: Callable[[dict[str, Any]], Any]) -> Any:
        z, kept = x["z"], []
        for index in range(chain.layers):
            z, *own = layer(x | {"z": z, "state": states[index % len(states)]})
            kept += own
        return z, kept

    stock = {"compiled": mx.compile(QWEN.written_out)}
    if recurrence := getattr(mx.fast, "gated_delta_update", None):
        stock["mx.fast"] = mx.compile(partial(QWEN.written_out, recurrence=recurrence))
    ours = partial(run, lambda own: gated_delta_step(**QWEN.for_ours(own)))
    return Contest(chain, ours, {name: partial(run, layer) for name, layer in stock.items()})


CONTESTS = {"gated_delta_step": step}
MOST_TOKENS = {"gated_delta_step": 32}
