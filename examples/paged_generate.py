"""A small continuous-batching engine for Llama-like models, with a paged KV cache.

Every step runs one ragged batch: a chunk of each new prompt, and one token of every other request.
A request joins as soon as there are blocks for it, and gives them back when it ends. If its prompt
begins as a running request does, it shares that request's blocks and computes only the rest.
"""

import argparse
import shutil
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from operator import eq
from typing import Any

import mlx.core as mx
from mlx_lm import load

from mlx_fused import Rotary, copy_blocks, locate_tokens, paged_attention, rope_pool_fused

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # The one that the tests check.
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
    prompt: list[int]
    max_tokens: int
    generated: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    cached: int = 0  # How many of its tokens are in the pools.
    shared: int = 0  # How many of those it did not have to compute.

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.generated

    def prefix_of(self, prompt: list[int]) -> int:
        """How much of a prompt it has cached. The last token is left, for its logits."""
        return sum(takewhile(bool, map(eq, self.tokens[: self.cached], prompt[:-1])))


class Engine:
    def __init__(
        self,
        model: Any,
        stop: set[int],
        blocks: int = 512,
        max_batch: int = 3,
        kv_bits: int | None = None,
    ) -> None:
        if model.model_type != "llama":
            raise ValueError(f"This engine runs Llama-like models, but got {model.model_type}.")
        self.model, self.stop, self.blocks, self.max_batch = model, stop, blocks, max_batch
        self.kv_bits = kv_bits
        attention = model.layers[0].self_attn
        self.rotary = Rotary.from_module(attention.rope)

        def pool() -> Any:
            shape = (blocks, BLOCK_SIZE, attention.n_kv_heads, attention.head_dim)
            zeros = mx.zeros(shape, model.model.norm.weight.dtype)
            return mx.quantize(zeros, group_size=32, bits=kv_bits) if kv_bits else zeros

        self.pools = [pool() for _ in range(2 * len(model.layers))]  # K and V of each layer.
        # It traces once for each set of shapes, so it is for decoding, where those are few.
        self.compiled_step = mx.compile(self.step, inputs=model.state)

    def forward(self, batch: list[Request], chunks: list[list[int]]) -> mx.array:
        """The logits after each request's chunk."""
        tokens = mx.array([token for chunk in chunks for token in chunk])
        starts = mx.array([0, *accumulate(map(len, chunks))])
        width = 1 << max(len(request.blocks) for request in batch).bit_length()  # Few sizes.
        table = mx.array([r.blocks + [-1] * (width - len(r.blocks)) for r in batch])
        cached = mx.array([request.cached for request in batch])
        step = self.compiled_step if len(tokens) == len(batch) else self.step
        logits, self.pools = step(tokens, starts, cached, table, self.pools)
        return logits

    def step(
        self,
        tokens: mx.array,
        starts: mx.array,
        cached: mx.array,
        table: mx.array,
        pools: list[Any],
    ) -> tuple[mx.array, list[Any]]:
        """All that changes from step to step is an argument, so that this can be compiled."""
        pools, lengths = list(pools), cached + starts[1:] - starts[:-1]
        x = self.model.model.embed_tokens(tokens)
        positions, slots = locate_tokens(
            cached, starts, len(x), block_size=BLOCK_SIZE, block_table=table
        )

        for index, layer in enumerate(self.model.layers):
            attention, h = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                mx.unflatten(projection(h), -1, (-1, attention.head_dim))
                for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            own = slice(2 * index, 2 * index + 2)
            # These two calls are all that happens between the projections.
            q, _, *pools[own] = rope_pool_fused(
                q, k, v, positions, slots, *pools[own], rotary=self.rotary
            )
            heads = paged_attention(
                q,
                *pools[own],
                lengths,
                starts,
                block_table=table,
                scale=attention.scale,
                v_bits=self.kv_bits,
            )
            x = x + attention.o_proj(heads.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))

        last = self.model.model.norm(x[starts[1:] - 1])
        if self.model.args.tie_word_embeddings:
            return self.model.model.embed_tokens.as_linear(last), pools
        return self.model.lm_head(last), pools

    def admit(self, request: Request, batch: list[Request]) -> bool:
        """Gives a request its blocks, if enough are free."""
        prefixes = {other: other.prefix_of(request.prompt) for other in batch}
        donor = max(prefixes, key=prefixes.__getitem__, default=request)
        whole, rest = divmod(prefixes.get(donor, 0), BLOCK_SIZE)
        needed = -(-(len(request.prompt) + request.max_tokens) // BLOCK_SIZE) - whole
        free = sorted(set(range(self.blocks)).difference(*(other.blocks for other in batch)))
        if needed > len(free):
            if not batch:
                raise ValueError(f"A request needs {needed} blocks, of the pools' {len(free)}.")
            return False
        request.blocks = donor.blocks[:whole] + free[:needed]
        request.cached = request.shared = whole * BLOCK_SIZE + rest
        if rest:  # Both will write to this block, so it is copied and not shared.
            self.pools = copy_blocks(
                self.pools, mx.array([donor.blocks[whole]]), mx.array(free[:1])
            )
        return True

    def run(self, requests: list[Request]) -> Iterator[list[Request]]:
        """Decodes greedily, and yields after each step the requests that have just ended."""
        waiting, batch = deque(requests), []
        while waiting or batch:
            # One joins at a time, so that the next can share what it computes.
            if waiting and len(batch) < self.max_batch and self.admit(waiting[0], batch):
                batch.append(waiting.popleft())

            chunks = [request.tokens[request.cached :][:PROMPT_CHUNK] for request in batch]
            tokens = self.forward(batch, chunks).argmax(-1).tolist()
            ended = []
            for request, chunk, token in zip(batch, chunks, tokens, strict=True):
                request.cached += len(chunk)
                if request.cached < len(request.prompt):
                    continue
                request.generated.append(token)
                if token in self.stop or len(request.generated) >= request.max_tokens:
                    ended.append(request)
            batch = [request for request in batch if request not in ended]
            yield ended


def encode(tokenizer: Any, prompt: str) -> list[int]:
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument("--kv-bits", type=int, choices=(4, 8), help="quantize the pools")
    options = parser.parse_args()

    model, tokenizer = load(options.model, revision=REVISION if options.model == MODEL else None)
    model.set_dtype(getattr(mx, options.dtype))
    prompts = {Request(encode(tokenizer, p), options.max_tokens): p for p in options.prompts}

    def text(request: Request) -> str:
        return tokenizer.decode(request.generated, skip_special_tokens=True)

    # Answers that are still growing show on one line each, below those that have ended.
    running, live_lines = list(prompts), 0
    engine = Engine(model, set(tokenizer.eos_token_ids), kv_bits=options.kv_bits)
    for ended in engine.run(list(prompts)):
        print("\x1b[F\x1b[K" * live_lines, end="")
        for request in ended:
            running.remove(request)
            print(f"> {prompts[request]}\n{text(request)}\n")
        live = [r for r in running if r.generated and sys.stdout.isatty()]
        for request in live:
            print("...", " ".join(text(request).split())[6 - shutil.get_terminal_size().columns :])
        live_lines = len(live)
        sys.stdout.flush()
    shared, total = (
        sum(x) for x in zip(*((r.shared, len(r.prompt)) for r in prompts), strict=True)
    )
    print(f"Shared prefixes spared {shared} of the prompts' {total} tokens.")


if __name__ == "__main__":
    main()
