"""What each quantized cache costs a model in decoding: its perplexity, and its KL divergence.

The text is cut into passages. Each begins as a prompt, and the rest is scored, in steps of 16
tokens. With any of these caches, such a step gives what 16 steps of one token do. The divergence
is from the same model with mlx-lm's unquantized cache.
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

STEP = 16
CACHES = [(paged, bits) for bits in (None, 8, 4) for paged in (False, True)]


def multiply_in_float32() -> None:
    """MLX's 16-bit products are too slow on a CPU. This rounds as a GPU does: once, at the end."""

    def linear(module: Any, x: mx.array) -> mx.array:
        product = x.astype(mx.float32) @ module.weight.astype(mx.float32).T
        return (product + module.get("bias", 0)).astype(x.dtype)

    nn.Linear.__call__ = nn.Embedding.as_linear = linear


def log_probabilities(model: Any, passage: mx.array, prompt: int, cache: list[Any]) -> mx.array:
    """For the tokens that follow the first one after the prompt."""
    model(passage[None, :prompt], cache=cache)
    mx.eval([one.state for one in cache])
    steps = []
    for start in range(prompt, len(passage) - 1, STEP):
        logits = model(passage[None, :-1][:, start : start + STEP], cache=cache)[0]
        steps.append(nn.log_softmax(logits.astype(mx.float32)))
        mx.eval(steps)
    return mx.concatenate(steps)


def cache_for(model: Any, paged: bool, bits: int | None) -> list[Any]:
    if paged:
        accelerate(model, paged=True, kv_bits=bits)
        return make_prompt_cache(model)
    restore(model)
    return [QuantizedKVCache(64, bits) for _ in model.layers] if bits else make_prompt_cache(model)


def scores(model: Any, passage: mx.array, prompt: int) -> mx.array:
    """The mean loss and divergence for each of CACHES."""
    rows, exact = [], None
    for paged, bits in CACHES:
        own = log_probabilities(model, passage, prompt, cache_for(model, paged, bits))
        exact = own if exact is None else exact
        loss = -mx.take_along_axis(own, passage[prompt + 1 :, None], -1).mean()
        rows.append([loss.item(), (mx.exp(exact) * (exact - own)).sum(-1).mean().item()])
    return mx.array(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=512, help="in a passage")
    parser.add_argument("--prompt", type=int, default=256, help="of those tokens")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    options = parser.parse_args()
    if not 0 < options.prompt < options.tokens - 1:
        parser.error(f"--prompt must be from 1 to {options.tokens - 2}, but got {options.prompt}")
    model, tokenizer = load(options.model)
    tokens = tokenizer.encode(options.text.read_text("utf-8-sig"))
    if len(tokens) < (wanted := options.passages * options.tokens):
        parser.error(f"the text must have {wanted} tokens, but has {len(tokens)}")
    passages = mx.array(tokens[:wanted]).reshape(options.passages, -1)
    model.set_dtype(getattr(mx, options.dtype))
    if mx.default_device() == mx.cpu:
        multiply_in_float32()
    means = mx.stack([scores(model, one, options.prompt) for one in passages]).mean(0)
    for (paged, bits), (loss, divergence) in zip(CACHES, means.tolist(), strict=True):
        name = f"{'paged' if paged else 'mlx-lm'}, {f'{bits} bits' if bits else options.dtype}"
        print(f"{name:<18}perplexity {math.exp(loss):.2f}, KL divergence {abs(divergence):.4f}")


if __name__ == "__main__":
    main()
