"""One attention layer of DeepSeek-V3's kind, in microseconds: stock mlx-lm against a paged cache.

The layer is mlx-lm's own, with its projections, its cache update and the building of its graph.
"""

import argparse
import statistics
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import deepseek_v3

from decode import active_memory, decoding, filled, milliseconds
from mlx_fused._tools.bench.models import ways

LAYERS, WIDTH = 8, 1024

# The new tokens of each sequence, and the lengths before them.
ROWS = {
    "1 x 1k": (1, [1000]),
    "1 x 32k": (1, [32_000]),
    "4 new on 16k": (4, [16_000]),
    "32 ragged": (1, [round(2 ** (7 + 7 * i / 31)) for i in range(32)]),
}


class Nothing(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        return x


def attention_alone(heads: int) -> Any:
    """A narrow model with the real latents and heads, and no MLPs."""
    args = deepseek_v3.ModelArgs(
        vocab_size=256,
        hidden_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=heads,
        q_lora_rank=256,
    )
    model = deepseek_v3.Model(args)
    for layer in model.layers:
        layer.mlp = Nothing()
    model.set_dtype(mx.bfloat16)
    mx.eval(model.parameters())
    return model


def measure(model: Any, new: int, lengths: list[int]) -> tuple[float, float]:
    """The time of a layer, and the peak memory as a multiple of that of the weights and caches."""
    steps = decoding(model, filled(model, lengths), len(lengths), new)
    next(steps)
    held = active_memory()
    mx.reset_peak_memory()
    return milliseconds(steps.__next__) * 1e3 / LAYERS, mx.get_peak_memory() / held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="+", type=int, default=[20, 128])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[*ROWS], metavar="ROW")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(mx.device_info()["device_name"])
    chosen = {name: way for name, way in ways(8).items() if name != "accelerated"}
    for heads in options.heads:
        model = attention_alone(heads)
        for row in options.rows:
            results: dict[str, list[tuple[float, float]]] = {name: [] for name in chosen}
            for _ in range(options.rounds):
                for name, prepare in chosen.items():
                    prepare(model)
                    results[name].append(measure(model, *ROWS[row]))
            times = {name: statistics.median(t for t, _ in own) for name, own in results.items()}
            cells = (
                f"{name} {time:.0f} ({times['stock'] / time:.2f}x, peak {results[name][-1][1]:.2f})"
                for name, time in times.items()
            )
            print(f"{heads:>3} heads, {row:<14}{'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
