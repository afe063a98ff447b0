"""A contest for copy_blocks, on the K and V pools of four layers of Llama-3-8B."""

from collections.abc import Callable

import mlx.core as mx

from ...._ops import copy_blocks
from ...bench.timing import Chain, Contest, normal

POOLS, BLOCK = 8, (16, 8, 128)
DTYPE = mx.bfloat16

Copy = Callable[[list[mx.array], mx.array, mx.array], list[mx.array]]


def _assign(pools: list[mx.array], sources: mx.array, targets: mx.array) -> list[mx.array]:
    for pool in pools:
        pool[targets] = pool[sources]
    return pools


def copies(tokens: int) -> Contest:
    """As many blocks as hold these tokens, in pools of at least 256."""
    pairs = -(-tokens // BLOCK[0])
    first = [normal(max(2 * pairs, 256), *BLOCK, dtype=DTYPE) for _ in range(POOLS)]
    chain = Chain(2 * POOLS * pairs * first[0][0].nbytes)
    mx.eval(sources := mx.arange(pairs) * 2, targets := sources + 1)

    def steps(copy: Copy) -> Callable[[], list[mx.array]]:
        mx.eval(pools := [mx.array(pool) for pool in first])

        def step() -> list[mx.array]:
            for _ in range(chain.layers):
                pools[:] = copy(pools, sources, targets)
            return pools

        return step

    return Contest(chain, steps(copy_blocks), {"eager": steps(_assign)})


CONTESTS = {"copy_blocks": copies}
