"""Agents that talk to a server through the openai client, and narrow random models for them."""

import importlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten
from openai import OpenAI
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

AGENTS, SYSTEM, TURNS, MESSAGE, REPLY, EDITS = 8, 8000, 10, 200, 32, 2
VOCABULARY = 1000
ROLES = {"system": 1, "user": 2, "assistant": 3}  # The token that begins each message.

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 65_536,
    "tie_word_embeddings": False,
}
TOKEN_BYTES = 4 * 2 * 64 * 4  # Of the dense model.

MODELS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3"},
    "windowed": {"model_type": "gemma3_text", "sliding_window": 1024, "sliding_window_pattern": 4},
    # One recurrent state takes as much memory as the keys and values of 1,600 tokens.
    "hybrid": {
        "model_type": "qwen3_next",
        "full_attention_interval": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "partial_rotary_factor": 0.25,
        "mlp_only_layers": [0, 1, 2, 3],
        "num_experts": 0,
        "num_experts_per_tok": 0,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 0,
        "shared_expert_intermediate_size": 0,
    },
}


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]
    logprobs: list[float]
    computed: int  # Of the prompt's tokens.


def save_model(name: str, folder: Path) -> Any:
    """With a token for each word, and an end token that the model cannot give."""
    config = SIZES | MODELS[name]
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    mx.save_safetensors(str(folder / "model"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    level = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY + 1)}, "w0"))
    level.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}w{{ " + str(ROLES) + "[m.role] }} {{ m.content }} {% endfor %}"
        "{% if add_generation_prompt %}w3{% endif %}"
    )
    PreTrainedTokenizerFast(
        tokenizer_object=level, eos_token=f"w{VOCABULARY}", chat_template=template
    ).save_pretrained(folder)
    model.eval()
    return model


def words(random: Random, count: int) -> list[int]:
    return random.choices(range(4, VOCABULARY), k=count)


def text_of(tokens: list[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


def ask(client: OpenAI, messages: list[tuple[str, list[int]]], count: int = REPLY) -> Turn:
    answer: Any = client.chat.completions.create(
        model="default_model",
        messages=[{"role": role, "content": text_of(tokens)} for role, tokens in messages],
        max_tokens=count,
        temperature=0,
        logprobs=True,
    )
    prompt = [token for role, own in messages for token in (ROLES[role], *own)] + [3]
    steps, usage = answer.choices[0].logprobs.content, answer.usage
    assert (usage.prompt_tokens, len(steps)) == (len(prompt), count)
    computed = len(prompt) - usage.prompt_tokens_details.cached_tokens
    return Turn(prompt, [step.id for step in steps], [step.logprob for step in steps], computed)


def converse(client: OpenAI, seed: int) -> list[Turn]:
    """An edit rewrites the second half of the agent's last message, and drops the reply to it."""
    random, turns = Random(seed), []
    messages = [("system", words(Random(AGENTS), SYSTEM))]
    edits = random.sample(range(1, TURNS), EDITS)
    for turn in range(TURNS):
        kept: list[int] = []
        if turn in edits:
            *messages, (_, last), _ = messages
            kept = last[: len(last) // 2]
        messages.append(
            ("user", kept + words(random, random.randint(MESSAGE // 2, 3 * MESSAGE // 2)))
        )
        turns.append(ask(client, messages))
        messages.append(("assistant", turns[-1].reply))
    return turns


def run_agents(client: OpenAI) -> list[Turn]:
    """They all begin at once, on a cold server."""
    with ThreadPoolExecutor(AGENTS) as agents:
        return [
            turn for own in agents.map(partial(converse, client), range(AGENTS)) for turn in own
        ]


def distinct_tokens(turns: list[Turn]) -> int:
    """Of prompts and replies, with each prefix counted once."""
    sequences = [[], *sorted(turn.prompt + turn.reply for turn in turns)]
    return sum(len(b) - sum(takewhile(bool, map(eq, a, b))) for a, b in pairwise(sequences))


def largest_error(model: Any, turns: list[Turn]) -> float:
    """Between the log-probability of a reply's token and the best one of a pass without a cache."""
    error, whole = 0.0, list[int]()
    for turn in sorted(turns, key=lambda one: one.prompt + one.reply, reverse=True):
        tokens = turn.prompt + turn.reply
        if whole[: len(tokens)] != tokens:
            whole, logits = tokens, model(mx.array([tokens]))[0]
        own = logits[len(turn.prompt) - 1 : len(tokens) - 1]
        own = own - mx.logsumexp(own, axis=-1, keepdims=True)
        right = mx.stack([own[mx.arange(len(own)), mx.array(turn.reply)], own.max(axis=-1)])
        error = max(error, mx.abs(right - mx.array(turn.logprobs)).max().item())
    return error
