"""A compiled step's time and memory with ten times the sequences, context, experts or layers.

The base is a short Qwen3.5-35B-A3B, which has every kind of layer that the rules take. Memory is
the peak while it decodes, less the weights.
"""

import statistics
from typing import NamedTuple

import mlx.core as mx

from decode import active_memory, decoding, filled, milliseconds
from mlx_fused import accelerate
from models import build


class Sizes(NamedTuple):
    sequences: int = 2
    context: int = 10_000
    experts: int = 64
    layers: int = 4


def measure(sizes: Sizes) -> tuple[float, int]:
    """Milliseconds and bytes."""
    model = build("Qwen3.5-35B-A3B", sizes.layers, num_experts=sizes.experts)
    accelerate(model, paged=True, compile=True)
    weights = active_memory()
    steps = decoding(model, filled(model, [sizes.context] * sizes.sequences), sizes.sequences)
    active_memory()
    mx.reset_peak_memory()
    time = statistics.median(milliseconds(steps.__next__) for _ in range(5))
    return time, mx.get_peak_memory() - weights


def main() -> None:
    time, memory = measure(base := Sizes())
    print(f"{mx.device_info()['device_name']}, {base}: {time:.2f} ms, {memory / 2**20:.0f} MiB")
    for name, size in base._asdict().items():
        own_time, own_memory = measure(base._replace(**{name: 10 * size}))
        ratios = f"time {own_time / time:.2f}x, memory {own_memory / memory:.2f}x"
        print(f"ten times the {name:<11}{ratios}", flush=True)


if __name__ == "__main__":
    main()
