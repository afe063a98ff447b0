"""Where a call's time goes at one token, and what MLX itself spends on a node of the same shape.

mx.depends with four outputs and eight inputs has the graph of rope_pool_fused, and runs no kernel.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_fused import Rotary, rope_pool_fused
from mlx_fused._tools.bench.timing import normal

LAYERS = 32


def phases(layer: Callable[..., Any]) -> list[float]:
    """Microseconds per layer to build the graph, to encode it, and to wait for the device."""
    first, k, v = (normal(1, heads, 128, dtype=mx.bfloat16) for heads in (32, 8, 8))
    pools = [[normal(16, 8, 128, dtype=mx.bfloat16) for _ in "kv"] for _ in range(LAYERS)]
    samples = []
    for _ in range(300):
        start, q = time.perf_counter(), first
        for own in pools:
            q, _, own[0], own[1] = layer(q, k, v, own[0], own[1])
        built = time.perf_counter()
        mx.async_eval(q, pools)
        encoded = time.perf_counter()
        mx.eval(q)
        samples.append((built - start, encoded - built, time.perf_counter() - encoded))
    return [statistics.median(phase) * 1e6 / LAYERS for phase in zip(*samples, strict=True)]


def main() -> None:
    position, slot, table, rotary = (
        mx.array([5]),
        mx.array([3]),
        mx.array([0]),
        Rotary(128, base=1e4),
    )
    layers: dict[str, Callable[..., Any]] = {
        "rope_pool_fused": lambda q, k, v, a, b: rope_pool_fused(
            q, k, v, position, slot, a, b, rotary=rotary
        ),
        "the same graph, no kernel": lambda q, k, v, a, b: mx.depends(
            [q, k, a, b], [v, position, slot, table]
        ),
        "one op, one output": lambda q, k, v, a, b: (mx.negative(q), k, a, b),
    }
    print(f"{mx.device_info()['device_name']:<27}{'build':>8}{'encode':>8}{'wait':>8}{'total':>8}")
    for name, layer in layers.items():
        times = phases(layer)
        print(f"{name:<27}" + "".join(f"{t:>8.1f}" for t in (*times, sum(times))))


if __name__ == "__main__":
    main()
