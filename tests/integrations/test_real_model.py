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
from ctypes.util import find_library
from random import Random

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


class Server:
    def __init__(self, process, port):
        self.process = process
        self.url = f"http://127.0.0.1:{port}/v1/chat/completions"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, prompt, **options):
        messages = [{"role": "user", "content": prompt}]
        body = {"messages": messages, "max_tokens": TOKENS, "temperature": 0} | options
        return self.opener.open(self.url, json.dumps(body).encode(), timeout=300)

    def ask(self, prompt, **options):
        with self.post(prompt, **options) as response:
            return json.load(response)

    def hang_up(self, prompt, lines):
        with self.post(prompt, stream=True, max_tokens=500) as response:
            assert all(response.readline() for _ in range(lines))

    def pools_at_rest(self):
        """The server notices a hang-up only some tokens later."""
        for _ in range(120):
            print(file=self.process.stdin, flush=True)
            state = json.loads(self.process.stdout.readline())
            if state["used"] == state["cached"]:
                return state
            time.sleep(0.5)
        raise AssertionError(f"Blocks have leaked: {state}")


@contextmanager
def serving(folder, log, *flags, package="mlx_fused"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--model", folder, "--host", "127.0.0.1", "--port", str(port), *flags]
    command = [
        sys.executable,
        ROOT / "tests/integrations/watched_server.py",
        package,
        "server",
        *flags,
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    if blas := find_library("openblas"):  # The BLAS in MLX's wheel for Linux is far slower.
        environment |= {"LD_PRELOAD": blas, "OPENBLAS_NUM_THREADS": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen(command, stderr=file, env=environment, **pipes) as process,
    ):
        try:
            for _ in range(600):
                with socket.socket() as client:
                    if process.poll() is not None or client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield Server(process, port)
        finally:
            process.kill()


def content(reply):
    return reply["choices"][0]["message"]["content"]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.long
def test_server_with_concurrent_requests_that_share_a_prefix(folder, texts, tmp_path):
    with serving(folder, tmp_path / "log") as server, ThreadPoolExecutor(4) as pool:
        # The first fills the prompt cache, which the others copy and trim.
        replies = [server.ask(PROMPTS[0]), *pool.map(server.ask, [*PROMPTS, PROMPTS[1]])]
    assert [content(reply) for reply in replies] == [texts[0], *texts, texts[1]]
    assert all(map(cached_tokens, replies[1:]))
    assert "30 of 30 attention layers fused" in (tmp_path / "log").read_text()


# More than the server's prompt cache holds, so it keeps evicting.
QUESTIONS = [
    f"{start} {end}"
    for start in ("Name a", "In a few words, and for a child, describe a")
    for end in ("fruit.", "river.", "big cat.", "planet.", "town in the north of Italy.", "bird.")
]


@pytest.fixture(scope="module")
def answers(folder, tmp_path_factory):
    with serving(folder, tmp_path_factory.mktemp("stock") / "log", package="mlx_lm") as server:
        return {question: content(server.ask(question)) for question in QUESTIONS}


@pytest.mark.long
@pytest.mark.parametrize("bits", [None, 8])
def test_paged_server_under_load_leaks_nothing(folder, answers, tmp_path, bits):
    random = Random(0)
    flags = ["--paged", *(["--kv-bits", str(bits)] if bits else [])]
    replies, states = [], []

    def visit(question, lines):
        if lines is None:
            replies.append((question, server.ask(question)))
        else:
            server.hang_up(question, lines)

    with serving(folder, tmp_path / "log", *flags) as server, ThreadPoolExecutor(16) as clients:
        server.ask(PROMPTS[2])
        for _ in range(4):
            # Of every 55, five hang up: at once, during the prompt or during the answer.
            patience = random.sample([0, 0, 1, 3, 6, *[None] * 50], 55)
            list(clients.map(visit, random.choices(QUESTIONS, k=55), patience))
            states.append(server.pools_at_rest())

    log = (tmp_path / "log").read_text()
    assert "30 of 30 attention layers fused, 30 paged, 30 with our attention" in log
    assert len(replies) == 200
    assert all(cached_tokens(reply) for _, reply in replies)
    right = sum(content(reply) == answers[question] for question, reply in replies)
    assert right >= (180 if bits else 200)
    for state in states:
        assert state["arrays in pools"] == 30 * 2 * (3 if bits else 1)
        assert state["cached"] < state["cached if not shared"]
        assert state["capacity"] < 128
        assert state["other bytes"] < 1.005 * states[0]["other bytes"]
