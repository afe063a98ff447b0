"""SmolLM2-135M-Instruct in float32 gives stock mlx-lm's greedy text, however it is run."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from random import Random
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from mlx_lm import batch_generate, load, stream_generate

from helpers import distance, primitives
from mlx_fused import accelerate
from servers import Answer, logprobs_without_a_cache, serving
from toolchain import ROOT, missing, run

sys.path.append(str(ROOT / "examples"))
import paged_generate

pytestmark = pytest.mark.xdist_group("real model")

# They share the chat template's system prompt, and then some words.
PROMPTS = ["Name a fruit.", "Name a river in France.", "Hi"]
TOKENS = 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model, in float32."""
    try:
        source = snapshot_download(
            paged_generate.MODEL,
            revision=paged_generate.REVISION,
            allow_patterns=["*.json", "*.safetensors"],
        )
    except OSError as error:
        missing(f"{paged_generate.MODEL} could not be downloaded: {error}")
    folder = tmp_path_factory.mktemp("model")
    shutil.copytree(
        source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    weights = mx.load(f"{source}/model.safetensors")
    mx.save_safetensors(
        str(folder / "model"), {n: x.astype(mx.float32) for n, x in weights.items()}
    )
    yield str(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load(folder, lazy=True)[1]


@pytest.fixture(scope="module")
def prompts(tokenizer):
    return [paged_generate.encode(tokenizer, prompt) for prompt in PROMPTS]


def generate(model, tokenizer, prompt, **options):
    return [
        r.token for r in stream_generate(model, tokenizer, prompt, max_tokens=TOKENS, **options)
    ]


@pytest.fixture(scope="module")
def expected(folder, tokenizer, prompts):
    model = load(folder)[0]
    return [generate(model, tokenizer, prompt) for prompt in prompts]


@pytest.fixture(scope="module")
def texts(tokenizer, expected):
    return [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in expected]


@pytest.fixture(scope="module")
def fused(folder):
    model = load(folder)[0]
    assert len(accelerate(model).fused) == 30
    return model


def test_paged_example(folder, tokenizer, prompts, expected, monkeypatch):
    monkeypatch.setattr(paged_generate, "PROMPT_CHUNK", 20)
    requests = [paged_generate.Request(list(prompt), TOKENS) for prompt in prompts]
    # The third request has to wait for the blocks of the first, which ends before the second.
    requests[0].max_tokens = 3
    engine = paged_generate.Engine(load(folder)[0], set(tokenizer.eos_token_ids), blocks=5)
    assert sum(map(len, engine.run(requests))) == 3
    assert [request.generated for request in requests] == [expected[0][:3], *expected[1:]]
    assert [request.shared > 16 for request in requests] == [False, True, True]


@pytest.fixture(scope="module")
def stock_logits(folder, prompts):
    model = load(folder)[0]
    return [model(mx.array([prompt]))[0, -1] for prompt in prompts[:2]]


@pytest.mark.long
@pytest.mark.parametrize(("kv_bits", "tolerance"), [(None, 1e-4), (8, 0.03)])
def test_paged_example_has_the_logits_of_mlx_lm(folder, prompts, stock_logits, kv_bits, tolerance):
    model = load(folder)[0]
    engine = paged_generate.Engine(model, set(), kv_bits=kv_bits)
    first, second = (paged_generate.Request(prompt, TOKENS) for prompt in prompts[:2])
    assert engine.admit(first, [])
    mx.eval(engine.forward([first], [first.prompt[:-1]]))
    first.cached = len(first.prompt) - 1
    assert engine.admit(second, [first])
    assert second.shared % 16 > 0

    logits = engine.forward([first, second], [r.prompt[r.cached :] for r in (first, second)])
    assert primitives(logits).count("PagedAttention") == len(model.layers)
    assert primitives(logits).count("CopyBlocks") == 1
    for ours, stock in zip(logits, stock_logits, strict=True):
        assert distance(ours, stock) < tolerance * mx.abs(stock).max().item()


def test_single_generation(fused, tokenizer, prompts, expected):
    assert generate(fused, tokenizer, prompts[0]) == expected[0]


@pytest.mark.long
def test_batched_generation(fused, tokenizer, prompts, texts):
    assert batch_generate(fused, tokenizer, prompts, max_tokens=TOKENS).texts == texts


@pytest.mark.long
def test_speculative_decoding(folder, fused, tokenizer, prompts, expected):
    # Without its last layers the draft is often wrong, so both caches are trimmed.
    draft = load(folder)[0]
    del draft.model.layers[26:]
    assert accelerate(draft).fused
    assert generate(fused, tokenizer, prompts[1], draft_model=draft) == expected[1]


@pytest.mark.long
def test_generate_command(folder, texts):
    flags = ["--model", folder, "--prompt", PROMPTS[2], "--max-tokens", str(TOKENS), "--temp", "0"]
    command = [sys.executable, "-m", "mlx_fused", "generate", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert texts[2] in done.stdout
    assert "30 of 30 attention layers fused" in done.stderr


@pytest.mark.long
def test_chat_command(folder, texts):
    flags = ["--model", folder, "--max-tokens", TOKENS, "--temp", 0]
    output = run(sys.executable, "-m", "mlx_fused", "chat", *flags, input=f"{PROMPTS[2]}\nq\n")
    assert texts[2] in output


# More than the server's prompt cache holds, so it keeps evicting.
QUESTIONS = [
    f"{start} {end}"
    for start in ("Name a", "In a few words, and for a child, describe a")
    for end in ("fruit.", "river.", "big cat.", "planet.", "town in the north of Italy.", "bird.")
]

# The bytes of a token's keys and values in float32.
TOKEN = 30 * 2 * 3 * 64 * 4


@pytest.fixture(scope="module")
def likeliest(folder, tokenizer):
    """The best token at each place of a reply, by a pass without a cache."""
    stock = load(folder)[0]

    def product(module, x):
        """NumPy's is many times as fast as that of MLX's wheel for Linux."""
        return mx.array(np.asarray(x[0]) @ np.asarray(module.weight).T)[None]

    @cache
    def find(question, reply):
        prompt = paged_generate.encode(tokenizer, question)
        with (
            patch.object(nn.Linear, "__call__", product),
            patch.object(nn.Embedding, "as_linear", product),
        ):
            logprobs = logprobs_without_a_cache(stock, prompt, list(reply))
        return tuple(logprobs.argmax(axis=-1).tolist())

    return find


@pytest.mark.long
@pytest.mark.parametrize(("bits", "limit"), [(None, 400 * TOKEN), (8, 200 * TOKEN)])
def test_server_under_load_is_right_within_a_tight_budget(folder, likeliest, tmp_path, bits, limit):
    """Sixteen requests would need 1,000 tokens' room, if they shared nothing."""
    flags = ["--kv-memory", limit, *(["--paged", "--kv-bits", bits] if bits else [])]
    random, answers, states = Random(0), [], []

    def visit(question, lines):
        body = {"path": "chat/completions", "messages": [{"role": "user", "content": question}]}
        if lines is not None:
            return server.hang_up(lines, **body)
        with server.post(max_tokens=TOKENS, logprobs=True, **body) as response:
            return answers.append(Answer(question, json.load(response)))

    with serving(folder, tmp_path / "log", *flags) as server, ThreadPoolExecutor(16) as clients:
        for _ in range(4):
            # Of every 55, five hang up: at once, during the prompt or during the answer.
            patience = random.sample([0, 0, 1, 3, 6, *[None] * 50], 55)
            list(clients.map(visit, random.choices(QUESTIONS, k=55), patience))
            states.append(server.at_rest())

    assert "30 of 30 attention layers fused, 30 paged, 30 with our" in server.log.read_text()
    assert len(answers) == 200
    assert sum(answer.cached > 0 for answer in answers) > 180
    right = sum(likeliest(one.prompt, tuple(one.reply)) == tuple(one.reply) for one in answers)
    assert right >= (180 if bits else 200)
    assert limit / 2 < states[-1]["most pool bytes"] <= limit
    assert all(state["other bytes"] < 1.005 * states[0]["other bytes"] for state in states)
