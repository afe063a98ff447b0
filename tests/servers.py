"""Runs `mlx-fused server` on a small model, and holds its replies to a pass without a cache."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes.util import find_library
from random import Random

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten, tree_map
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import architectures
from small_models import SIZES, small
from toolchain import ROOT

VOCABULARY = SIZES["vocab_size"]
THINK = 0


def words(count, seed):
    """Tokens that begin unlike those of nearby seeds. None is 0."""
    return [1 + seed % (VOCABULARY - 1), *Random(seed).choices(range(1, VOCABULARY), k=count - 1)]


def text_of(tokens):
    return " ".join(f"w{token}" for token in tokens)


def shaken(model, noise):
    """With a little noise, a model drafts well for itself, but not perfectly."""

    def shake(x):
        return x + noise * x.std() * mx.random.normal(x.shape) if x.ndim == 2 else x

    model.update(tree_map(shake, model.parameters()))
    return model


def saved(folder, name="qwen3", model=None, thinks=False, **changes):
    """A model's folder, with a token for each word and an end token that it cannot give."""
    folder.mkdir(exist_ok=True)
    weights = dict(tree_flatten((model or small(name, **changes)).parameters()))
    mx.save_safetensors(str(folder / "model"), weights)
    (folder / "config.json").write_text(json.dumps(architectures.config(name, **SIZES | changes)))
    tokens = [f"w{n}" for n in range(VOCABULARY + 1)]
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    if thinks:
        tokens[THINK], template = "<think>", template + "<think> w1"
        tokens.append("</think>")
    level = Tokenizer(models.WordLevel({word: n for n, word in enumerate(tokens)}, tokens[0]))
    level.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=level, eos_token=f"w{VOCABULARY}", chat_template=template
    ).save_pretrained(folder)
    return str(folder)


def logprobs_without_a_cache(stock, prompt, reply):
    logits = stock(mx.array([prompt + reply]))[0, len(prompt) - 1 : -1].astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


class Answer:
    def __init__(self, prompt, body):
        steps = body["choices"][0]["logprobs"]["content"]
        self.prompt, self.reply = prompt, [step["id"] for step in steps]
        self.logprobs = [step["logprob"] for step in steps]
        self.cached = body["usage"]["prompt_tokens_details"]["cached_tokens"]

    def check(self, stock, tolerance=1e-3):
        """Each token is the likeliest one, and has the probability that it should."""
        right = logprobs_without_a_cache(stock, self.prompt, self.reply)
        own = right[mx.arange(len(self.reply)), mx.array(self.reply)]
        assert self.logprobs == pytest.approx(own.tolist(), abs=tolerance)
        assert self.logprobs == pytest.approx(right.max(axis=-1).tolist(), abs=tolerance)
        return self


class Server:
    def __init__(self, process, port, log, stock):
        self.process, self.log, self.stock = process, log, stock
        self.url = f"http://127.0.0.1:{port}/v1"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, path="completions", **body):
        data = json.dumps({"temperature": 0} | body).encode()
        return self._opener.open(f"{self.url}/{path}", data, timeout=300)

    def answer(self, prompt, count, **options):
        with self.post(prompt=text_of(prompt), max_tokens=count, logprobs=True, **options) as reply:
            return Answer(prompt, json.load(reply))

    def ask(self, prompt, count, **options):
        answer = self.answer(prompt, count, **options)
        assert len(answer.reply) == count
        return answer.check(self.stock)

    def ask_together(self, prompts, count, **options):
        with ThreadPoolExecutor(len(prompts)) as clients:
            answers = list(clients.map(lambda one: self.answer(one, count, **options), prompts))
        assert {len(answer.reply) for answer in answers} == {count}
        return [answer.check(self.stock) for answer in answers]

    def refusal(self, path="completions", **body):
        with pytest.raises(urllib.error.HTTPError) as caught:
            self.post(path, **body)
        with caught.value as error:
            return error.code, json.load(error)["error"]

    def hang_up(self, lines, path="completions", **body):
        with self.post(path, stream=True, **{"max_tokens": 5000} | body) as response:
            assert all(response.readline() for _ in range(lines))

    def stats(self):
        with self._opener.open(f"{self.url}/cache/stats", timeout=300) as response:
            return json.load(response)

    def inside(self):
        """What watched_server.py has seen."""
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def at_rest(self):
        """The server notices a hang-up only some tokens later."""
        for _ in range(600):
            if not (state := self.inside())["leaked blocks"] and not state["holds"]:
                return state
            time.sleep(0.1)
        raise AssertionError(f"Blocks have leaked: {state}")


@contextmanager
def serving(folder, log, *flags, stock=None, **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--model", folder, "--host", "127.0.0.1", "--port", port, *flags]
    command = [sys.executable, ROOT / "tests/watched_server.py", "server", *map(str, flags)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    if blas := find_library("openblas"):  # The BLAS in MLX's wheel for Linux is far slower.
        environment |= {"LD_PRELOAD": blas, "OPENBLAS_NUM_THREADS": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen(command, stderr=file, env=environment, **pipes) as process,
    ):
        try:
            while process.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield Server(process, port, log, stock)
        finally:
            process.kill()
            print(log.read_text()[-5000:])
