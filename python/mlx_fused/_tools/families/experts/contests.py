"""Contests with Qwen3.5-35B-A3B's sizes in 4 bits. The experts have the shared one too."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from ...._backends import on_gpu
from ...._integrations.mlx_lm.startup.experts import Experts, Format
from ...._integrations.mlx_lm.startup.linear import Linear, in_turn
from ...bench.timing import Chain, Contest

_FOUR_BITS = Format("affine", 4, 64, False)
_EXTRAS = "weights", "shared_logit", "residual"
QWEN = Experts(mx.bfloat16, False, 2048, 8, (512, 512), "silu", _EXTRAS, (_FOUR_BITS,) * 6)


def experts(tokens: int, use: Experts = QWEN, count: int | None = None) -> Contest:
    """Each layer chooses other experts, so that a cache does not hold them."""
    count = count or (256 if on_gpu() else 32)
    layers, extras = use.layers(count), use.token_arrays(tokens)
    sizes = [sum(x.nbytes for x in one.values()) if one else 0 for one in layers]
    touched = 1 - (1 - use.top_k / count) ** tokens  # The share of the experts, on average.
    chain = Chain(round(sum(sizes[:3]) * touched) + sum(sizes[3:]))
    ranks = mx.argsort(mx.random.uniform(shape=(chain.layers, 1, tokens, count)))
    chosen, first = (
        [mx.contiguous(x[..., : use.top_k]) for x in ranks],
        use.normal(8, 1, tokens, use.width),
    )
    mx.eval(layers, extras, chosen, first)

    def step(layer: Callable[..., mx.array]) -> mx.array:
        x = first
        for indices in chosen:
            x = layer(x, indices, layers, extras)
        return x

    stock = {
        "eager": partial(use.stock, Format.stock),
        "sorted": partial(use.stock, Format.stock, sorts=True),
    }
    stock["compiled"] = mx.compile(stock["eager"])  # type: ignore[assignment]
    return Contest(chain, partial(step, use.ours), {n: partial(step, f) for n, f in stock.items()})


def linear(tokens: int, width: int = 2048, rows: tuple[int, ...] = (8192, 4096, 32, 32)) -> Contest:
    """By default, the projections that share the input of that model's gated delta layers.

    As in a model, several follow a norm, and a lone one is added to the residual.
    """
    projections, is_lone = tuple((n, _FOUR_BITS) for n in rows), len(rows) == 1
    use = Linear(mx.bfloat16, False, width, projections, not is_lone, has_residual=is_lone)
    chain = Chain(sum(rows) * width * 9 // 16)
    sets = [use.operands(seed, max(rows), tokens) for seed in range(chain.sets)]
    for arrays in (x := use.normal(99, 1, tokens, width), *sets):
        mx.eval(arrays)
    ways = use.ours, partial(use.stock, Format.stock)
    ours, stock = (in_turn(way, x, sets, chain.layers) for way in ways)
    return Contest(chain, ours, {"eager": stock})


CONTESTS = {"experts": experts, "linear": linear}
MOST_TOKENS = {"experts": 128, "linear": 8}
