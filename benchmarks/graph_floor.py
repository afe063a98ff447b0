"""Where a small call's time goes, and what MLX itself spends on a node of the same shape.

mx.depends with four outputs and eight inputs has the graph of rope_pool_fused, and runs no kernel.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_fused import Rotary, rope_pool_fused
from mlx_fused._tools.bench.timing import normal

LAYERS, SLOTS, TURNS, STEPS = 32, 512, 6, 50

Layer = Callable[..., Any]


def phases(layer: Layer, first: mx.array, pools: list[list[mx.array]]) -> tuple[float, ...]:
    """Seconds to build the graph of a step, to encode it, and to wait for the device."""
    start, q = time.perf_counter(), first
    for own in pools:
        q, _, own[0], own[1] = layer(q, *own)
    built = time.perf_counter()
    mx.async_eval(q, pools)
    encoded = time.perf_counter()
    mx.eval(q)
    return built - start, encoded - built, time.perf_counter() - encoded


def compare(tokens: int) -> None:
    first, k, v = (normal(tokens, heads, 128, dtype=mx.bfloat16) for heads in (32, 8, 8))
    pools = [[normal(SLOTS, 8, 128, dtype=mx.bfloat16) for _ in "kv"] for _ in range(LAYERS)]
    positions, slots, table = mx.arange(tokens) + 5, mx.arange(tokens), mx.array([0])
    mx.eval(positions, slots)
    rotary = Rotary(128, base=1e4)
    layers: dict[str, Layer] = {
        "the same graph, no kernel": lambda q, a, b: mx.depends(
            [q, k, a, b], [v, positions, slots, table]
        ),
        "rope_pool_fused": lambda q, a, b: rope_pool_fused(
            q, k, v, positions, slots, a, b, rotary=rotary
        ),
        "one op, one output": lambda q, a, b: (mx.negative(q), k, a, b),
    }
    if tokens == 1:
        # On CUDA, a kernel is slow to read so small an array, unless the host can pass its value.
        listed = mx.array([5]), mx.array([0])
        layers["with indices from lists"] = lambda q, a, b: rope_pool_fused(
            q, k, v, *listed, a, b, rotary=rotary
        )
    steps: dict[str, list[tuple[float, ...]]] = {name: [] for name in layers}
    for _ in range(TURNS):
        for name, layer in layers.items():
            steps[name] += [phases(layer, first, pools) for _ in range(STEPS)]
    floor = None
    for name, samples in steps.items():
        times = [statistics.median(phase) * 1e6 / LAYERS for phase in zip(*samples, strict=True)]
        floor = floor or sum(times)
        columns = "".join(f"{t:>8.1f}" for t in (*times, sum(times)))
        print(f"{tokens:>6}  {name:<27}{columns}{sum(times) / floor:>8.2f}")


def main() -> None:
    print(f"{mx.device_info()['device_name']}, in microseconds a layer")
    headings = "build", "encode", "wait", "total", "ratio"
    print(f"{'tokens':<35}" + "".join(f"{heading:>8}" for heading in headings))
    for tokens in (1, 8, 64, 512):
        compare(tokens)


if __name__ == "__main__":
    main()
