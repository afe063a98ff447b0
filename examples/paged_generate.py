"""A small continuous-batching engine for Llama-like models, with a paged KV cache.

Every step runs one ragged batch: a chunk of each new prompt, and one token of every other request.
A request joins as soon as there are blocks for it, and gives them back when it ends.
"""

import argparse
import shutil
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
from mlx_lm import load

from mlx_fused import Rotary, locate_tokens, rope_pool_fused

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "Write one sentence about the sea.",
    "Name three fruits.",
    "Why is the sky blue?",
]
BLOCK_SIZE = 16
PROMPT_CHUNK = 256


@dataclass(eq=False)
class Request:
    pending: list[int]  # Tokens that are not in the cache yet.
    max_tokens: int
    generated: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    cached: int = 0


class Engine:
    def __init__(self, model: Any, stop: set[int], blocks: int = 512, max_batch: int = 3) -> None:
        if model.model_type != "llama":
            raise ValueError(f"This engine runs Llama-like models, but got {model.model_type}.")
        self.model, self.stop, self.max_batch = model, stop, max_batch
        self.free = list(range(blocks))
        attention = model.layers[0].self_attn
        self.rotary = Rotary.from_module(attention.rope)
        shape = (blocks * BLOCK_SIZE, attention.n_kv_heads, attention.head_dim)
        dtype = model.model.norm.weight.dtype
        self.pools = [[mx.zeros(shape, dtype), mx.zeros(shape, dtype)] for _ in model.layers]

    def forward(self, batch: list[Request], chunks: list[list[int]]) -> mx.array:
        """The logits after each request's chunk."""
        starts = [0, *accumulate(map(len, chunks))]
        width = max(len(request.blocks) for request in batch)
        table = mx.array([r.blocks + [-1] * (width - len(r.blocks)) for r in batch])
        cached = mx.array([request.cached for request in batch])
        positions, slots = locate_tokens(
            cached, mx.array(starts), starts[-1], block_size=BLOCK_SIZE, block_table=table
        )
        all_slots = (table[..., None] * BLOCK_SIZE + mx.arange(BLOCK_SIZE)).flatten(1)
        contexts = [all_slots[i, : r.cached + len(chunks[i])] for i, r in enumerate(batch)]

        x = self.model.model.embed_tokens(mx.array([token for c in chunks for token in c]))
        for layer, pools in zip(self.model.layers, self.pools, strict=True):
            attention, h = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                mx.unflatten(projection(h), -1, (-1, attention.head_dim))
                for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            # The one launch: rotate q and k, and write k and v to this layer's pools.
            q, _, pools[0], pools[1] = rope_pool_fused(
                q, k, v, positions, slots, pools[0], pools[1], rotary=self.rotary
            )
            heads = [
                attend(q[start:end], pools[0][context], pools[1][context], attention.scale)
                for (start, end), context in zip(pairwise(starts), contexts, strict=True)
            ]
            x = x + attention.o_proj(mx.concatenate(heads))
            x = x + layer.mlp(layer.post_attention_layernorm(x))

        last = self.model.model.norm(x[mx.array(starts[1:]) - 1])
        if self.model.args.tie_word_embeddings:
            return self.model.model.embed_tokens.as_linear(last)
        return self.model.lm_head(last)

    def run(self, requests: list[Request]) -> Iterator[list[Request]]:
        """Decodes greedily, and yields after each step the requests that have just ended."""
        waiting, batch = deque(requests), []
        while waiting or batch:
            while waiting and len(batch) < self.max_batch:
                needed = -(-(len(waiting[0].pending) + waiting[0].max_tokens) // BLOCK_SIZE)
                if needed > len(self.free):
                    break
                batch.append(waiting.popleft())
                batch[-1].blocks = [self.free.pop() for _ in range(needed)]
            if not batch:
                raise ValueError(
                    f"A request needs {needed} blocks, of the pools' {len(self.free)}."
                )

            chunks = [request.pending[:PROMPT_CHUNK] for request in batch]
            tokens = self.forward(batch, chunks).argmax(-1).tolist()
            ended = []
            for request, chunk, token in zip(batch, chunks, tokens, strict=True):
                request.cached += len(chunk)
                del request.pending[: len(chunk)]
                if request.pending:
                    continue
                request.pending.append(token)
                request.generated.append(token)
                if token in self.stop or len(request.generated) >= request.max_tokens:
                    self.free += request.blocks
                    ended.append(request)
            batch = [request for request in batch if request not in ended]
            yield ended


def attend(q: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
    """Causal attention for one request. All three are [tokens, heads, head size]."""
    q, keys, values = (x.swapaxes(0, 1)[None] for x in (q, keys, values))
    out = mx.fast.scaled_dot_product_attention(q, keys, values, scale=scale, mask="causal")
    return out[0].swapaxes(0, 1).flatten(1)


def encode(tokenizer: Any, prompt: str) -> list[int]:
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    options = parser.parse_args()

    model, tokenizer = load(options.model)
    model.set_dtype(getattr(mx, options.dtype))
    prompts = {Request(encode(tokenizer, p), options.max_tokens): p for p in options.prompts}

    def text(request: Request) -> str:
        return tokenizer.decode(request.generated, skip_special_tokens=True)

    # Answers that are still growing show on one line each, below those that have ended.
    running, live_lines = list(prompts), 0
    for ended in Engine(model, set(tokenizer.eos_token_ids)).run(list(prompts)):
        print("\x1b[F\x1b[K" * live_lines, end="")
        for request in ended:
            running.remove(request)
            print(f"> {prompts[request]}\n{text(request)}\n")
        live = [r for r in running if r.generated and sys.stdout.isatty()]
        for request in live:
            print("...", " ".join(text(request).split())[6 - shutil.get_terminal_size().columns :])
        live_lines = len(live)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
