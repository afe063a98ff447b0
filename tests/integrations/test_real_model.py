"""SmolLM2-135M-Instruct in float32 gives stock mlx-lm's greedy text, however it is run."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import mlx.core as mx
import pytest
from huggingface_hub import snapshot_download
from mlx_lm import batch_generate, load, stream_generate

from helpers import distance, primitives
from mlx_fused import accelerate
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
        source = snapshot_download(paged_generate.MODEL, allow_patterns=["*.json", "*.safetensors"])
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


def test_batched_generation(fused, tokenizer, prompts, texts):
    assert batch_generate(fused, tokenizer, prompts, max_tokens=TOKENS).texts == texts


def test_speculative_decoding(folder, fused, tokenizer, prompts, expected):
    # Without its last layers the draft is often wrong, so both caches are trimmed.
    draft = load(folder)[0]
    del draft.model.layers[26:]
    assert accelerate(draft).fused
    assert generate(fused, tokenizer, prompts[1], draft_model=draft) == expected[1]


def test_generate_command(folder, texts):
    flags = ["--model", folder, "--prompt", PROMPTS[2], "--max-tokens", str(TOKENS), "--temp", "0"]
    command = [sys.executable, "-m", "mlx_fused", "generate", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert texts[2] in done.stdout
    assert "30 of 30 attention layers fused" in done.stderr


def test_chat_command(folder, texts):
    flags = ["--model", folder, "--max-tokens", TOKENS, "--temp", 0]
    output = run(sys.executable, "-m", "mlx_fused", "chat", *flags, input=f"{PROMPTS[2]}\nq\n")
    assert texts[2] in output


@contextmanager
def server(folder, log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--model", folder, "--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, "-m", "mlx_fused", "server", *flags]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with log.open("w") as file, subprocess.Popen(command, stderr=file, env=environment) as process:
        try:
            for _ in range(600):
                with socket.socket() as client:
                    if process.poll() is not None or client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1/chat/completions"
        finally:
            process.kill()


def test_server_with_concurrent_requests_that_share_a_prefix(folder, texts, tmp_path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(url, prompt):
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": TOKENS,
            "temperature": 0,
        }
        with direct.open(url, json.dumps(body).encode(), timeout=300) as response:
            return json.load(response)

    with server(folder, tmp_path / "log") as url, ThreadPoolExecutor(4) as pool:
        # The first fills the prompt cache, which the others copy and trim.
        replies = [ask(url, PROMPTS[0]), *pool.map(ask, [url] * 4, [*PROMPTS, PROMPTS[1]])]
    assert [r["choices"][0]["message"]["content"] for r in replies] == [texts[0], *texts, texts[1]]
    assert all(r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies[1:])
    assert "30 of 30 attention layers fused" in (tmp_path / "log").read_text()
