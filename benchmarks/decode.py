"""Tokens per second through mlx-lm's own loops, with and without accelerate.

The weights are random and in bfloat16. The two take turns on one model, and the median counts.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models import llama, qwen3

from mlx_fused import accelerate, restore

PROMPT, WARM_UP, TOKENS = 128, 8, 48

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads vocab_size"
SHAPES = {
    "Qwen3-0.6B": (qwen3, (1024, 3072, 28, 16, 151_936)),
    "Llama-3.2-1B": (llama, (2048, 8192, 16, 32, 128_256)),
    "Llama-3-8B": (llama, (4096, 14_336, 32, 32, 128_256)),
}


def build(name: str) -> Any:
    module, sizes = SHAPES[name]
    settings = dict(zip(SIZES.split(), sizes, strict=True)) | {
        "model_type": module.__name__.rpartition(".")[2],
        "num_key_value_heads": 8,
        "head_dim": 64 if name == "Llama-3.2-1B" else 128,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": name != "Llama-3-8B",
    }
    model = module.Model(module.ModelArgs.from_dict(settings))
    model.set_dtype(mx.bfloat16)
    mx.eval(model.parameters())
    return model


def rate(step: Callable[[], object]) -> float:
    for _ in range(WARM_UP):
        step()
    start = time.perf_counter()
    for _ in range(TOKENS):
        step()
    return TOKENS / (time.perf_counter() - start)


def single(model: Any, **options: Any) -> float:
    return rate(generate_step(mx.arange(PROMPT), model, max_tokens=-1, **options).__next__)


def batched(model: Any, size: int) -> float:
    generator = BatchGenerator(model, max_tokens=4 * TOKENS, prefill_batch_size=size)
    generator.insert([list(range(PROMPT - index)) for index in range(size)])
    try:
        return size * rate(generator.next)
    finally:
        generator.close()


LOOPS = {
    "plain": single,
    "rotating, wrapped": partial(single, max_kv_size=PROMPT),
    "8-bit cache": partial(single, kv_bits=8, quantized_kv_start=0),
    "batch of 8": partial(batched, size=8),
    "batch of 32": partial(batched, size=32),
}


def compare(model: Any, loop: Callable[[Any], float], rounds: int) -> str:
    restore(model)
    try:
        loop(model)
    except RuntimeError as error:
        return f"stock MLX cannot run this: {error}"[:80]
    rates: dict[Any, list[float]] = {restore: [], accelerate: []}
    peaks: dict[Any, list[int]] = {restore: [], accelerate: []}
    for _ in range(rounds):
        for prepare, own in rates.items():
            prepare(model)
            gc.collect()
            mx.synchronize()
            mx.reset_peak_memory()
            own.append(loop(model))
            peaks[prepare].append(mx.get_peak_memory())
    stock, fused = (statistics.median(own) for own in rates.values())
    memory = statistics.median(peaks[accelerate]) / statistics.median(peaks[restore])
    return f"{stock:>9.0f}{fused:>9.0f}{fused / stock:>9.2f}x{memory:>12.3f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(mx.device_info()["device_name"])
    print(f"{'shape':<14}{'cache':<19}{'stock':>9}{'fused':>9}{'speed-up':>10}{'peak memory':>13}")
    for name in options.models:
        model = build(name)
        for cache in options.loops:
            print(
                f"{name:<14}{cache:<19}{compare(model, LOOPS[cache], options.rounds)}", flush=True
            )
        del model
        mx.clear_cache()


if __name__ == "__main__":
    main()
