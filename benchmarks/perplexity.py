"""A model's perplexity on a text, with each paged cache and with mlx-lm's own caches.

The text is cut into passages. Each goes through a new cache, which all of its keys are read from.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import load
from mlx_lm.models.cache import QuantizedKVCache, make_prompt_cache

from mlx_fused import accelerate, restore

CHUNK = 256


def multiply_in_float32() -> None:
    """MLX's 16-bit products are too slow on a CPU. This rounds as a GPU does: once, at the end."""

    def linear(module: Any, x: mx.array) -> mx.array:
        product = x.astype(mx.float32) @ module.weight.astype(mx.float32).T
        return (product + module.get("bias", 0)).astype(x.dtype)

    nn.Linear.__call__ = nn.Embedding.as_linear = linear


def loss(model: Any, passage: mx.array, cache: list[Any]) -> float:
    total = 0.0
    for start in range(0, len(passage) - 1, CHUNK):
        chunk = passage[None, start : start + CHUNK + 1]
        logits = model(chunk[:, :-1], cache=cache).astype(mx.float32)
        total += nn.losses.cross_entropy(logits, chunk[:, 1:], reduction="sum").item()
    return total / (len(passage) - 1)


def perplexity(model: Any, passages: mx.array, paged: bool, bits: int | None) -> float:
    if paged:
        accelerate(model, paged=True, kv_bits=bits)
    else:
        restore(model)

    def make_cache() -> list[Any]:
        if bits and not paged:
            return [QuantizedKVCache(64, bits) for _ in model.layers]
        return make_prompt_cache(model)

    return math.exp(sum(loss(model, one, make_cache()) for one in passages) / len(passages))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=512, help="in a passage")
    options = parser.parse_args()
    model, tokenizer = load(options.model)
    tokens = tokenizer.encode(options.text.read_text("utf-8-sig"))
    if len(tokens) < (wanted := options.passages * options.tokens):
        parser.error(f"the text must have {wanted} tokens, but has {len(tokens)}")
    passages = mx.array(tokens[:wanted]).reshape(options.passages, -1)
    if mx.default_device() == mx.cpu:
        multiply_in_float32()
    for bits in (None, 8, 4):
        stock, paged = (perplexity(model, passages, paged, bits) for paged in (False, True))
        print(f"{bits or 16:>2} bits: mlx-lm {stock:.2f}, paged {paged:.2f}", flush=True)


if __name__ == "__main__":
    main()
