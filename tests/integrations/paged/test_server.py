"""mlx-fused server on small models. Every reply is held to a pass without a cache."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from paged_caches import KINDS, TOKEN
from servers import (
    THINK,
    VOCABULARY,
    Answer,
    logprobs_without_a_cache,
    saved,
    serving,
    shaken,
    text_of,
    words,
)
from small_models import small

FAILING = 0  # A token that `words` never gives.


def build(kind):
    name, changes = KINDS[kind]
    return small(name, **changes)


def serve(folder, kind, *flags, draft_noise=None, **variables):
    name, changes = KINDS[kind]
    if draft_noise is not None:
        draft = shaken(build(kind), draft_noise)
        flags += "--draft-model", saved(folder / "draft", name, draft, **changes)
    model = saved(folder / "model", name, **changes)
    return serving(model, folder / "log", *flags, stock=build(kind), **variables)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(kind, marks=pytest.mark.xdist_group(f"{kind} server"))
        for kind in ("dense", "windowed", "hybrid")
    ],
)
def server(request, tmp_path_factory):
    """With the default settings. Each test has tokens of its own."""
    folder = tmp_path_factory.mktemp("server")
    with serve(folder, request.param, FAILING_TOKEN=str(FAILING)) as running:
        running.is_recurrent = request.param == "hybrid"
        yield running


# mlx-lm serves a request with a seed alone, by other code.
both_ways = pytest.mark.parametrize("way", [{}, {"seed": 1}], ids=["batched", "alone"])


@both_ways
@pytest.mark.parametrize("length", [1, 2, 16, 17, 48])
def test_prompt_that_is_wholly_cached_is_answered(server, way, length):
    prompt = words(length, length + 3 * len(way))
    reply = server.ask(prompt, 5, **way).reply
    assert server.ask(prompt, 3, **way).cached == length - 1
    assert server.ask(prompt + reply, 3, **way).cached >= length - 1


@both_ways
def test_next_turn_computes_only_what_is_new(server, way):
    prompt = words(90, 60 + len(way))
    for turn in range(3):
        history = prompt + server.ask(prompt, 6, **way).reply
        prompt = history + words(30, turn)
        assert server.ask(prompt, 1, **way).cached >= len(history) - 1


@both_ways
def test_prefix_that_two_requests_shared_is_reused_to_within_a_block(server, way):
    prefix = words(203, 62 + len(way))
    cached = [server.ask(prefix + words(120, seed), 4, **way).cached for seed in range(3)]
    assert cached[2] > 203 - 16
    assert server.is_recurrent or cached[1:] == [203, 203]


def test_requests_that_arrive_together_compute_their_prefix_once(server):
    before = server.stats()
    answers = server.ask_together([words(800, 64) + words(5, seed) for seed in range(4)], 2)
    after, cached = server.stats(), sum(answer.cached for answer in answers)
    # A recurrent state cannot be cut back, so one that arrives late begins from an earlier one.
    assert cached >= (3 * 768 if server.is_recurrent else 3 * 800)
    assert after["prompt_tokens"] - before["prompt_tokens"] == 4 * 805
    assert after["reused_tokens"] - before["reused_tokens"] == cached


@pytest.mark.long
def test_those_that_wait_for_a_prefix_go_on_if_its_request_hangs_up(server):
    prefix = words(2500, 65)
    server.hang_up(0, prompt=text_of(prefix + words(2500, 0)))
    server.ask_together([prefix + words(5, seed) for seed in (1, 2)], 2)
    server.at_rest()


@both_ways
def test_request_that_fails_harms_no_other(server, way):
    prefix = words(300, 66 + len(way))
    bad = {"prompt": text_of([*prefix, FAILING, *words(9, 0)])} | way
    with ThreadPoolExecutor(6) as clients:
        running = clients.submit(server.answer, words(9, 68), 150)
        failing = [clients.submit(server.refusal, **bad) for _ in range(2)]
        waiting = [clients.submit(server.answer, prefix + words(9, seed), 4) for seed in (1, 2)]
    assert [one.result() for one in failing] == [(500, "ArithmeticError: This token fails.")] * 2
    answers = [one.result().check(server.stock) for one in (running, *waiting)]
    assert [len(answer.reply) for answer in answers] == [150, 4, 4]
    server.at_rest()


def test_stream_that_fails_ends_with_the_error(server):
    with server.post(prompt=text_of([FAILING, *words(9, 0)]), stream=True) as response:
        last = response.read().decode().split("data: ")[-1]
    assert "This token fails" in json.loads(last)["error"]["message"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": ""}, "no tokens"),
        ({"prompt": ["w1", "w2"]}, "one string"),
        ({"prompt": None}, "malformed"),
        ({"stop": [7]}, "malformed"),
        ({"seed": -1}, "seed must be"),
        ({"logit_bias": {"1": None}}, "wrong type"),
        ({"top_p": 2}, "top_p"),
        ({"logit_bias": {VOCABULARY: 5}}, f"has {VOCABULARY} tokens"),
        ({"logit_bias": {-1: 5}, "seed": 1}, "the token -1"),
        ({"temperature": 1, "top_k": VOCABULARY}, "top_k"),
        ({"temperature": 1, "xtc_probability": 0.5, "xtc_threshold": 0.9}, "threshold"),
        ({"path": "chat/completions", "messages": [7]}, "int"),
        ({"path": "chat/completions", "messages": [{"content": "w1"}]}, "role"),
    ],
)
def test_bad_request_is_refused_and_harms_no_other(server, body, message):
    with server.post(prompt="w2", stream=True, max_tokens=20, temperature=1) as running:
        assert running.readline()
        status, error = server.refusal(**{"prompt": "w1"} | body)
        assert running.read().decode().endswith("[DONE]\n\n")
    assert status == 400
    assert message in error
    assert len(server.answer(words(5, 69), 2, temperature=1).reply) == 2


def test_bias_applies_to_its_own_request_alone(server):
    def ask(number):
        if number % 3 < 2:
            return server.ask(words(3 + number, 200 + number), 1 + number % 5)
        answer = server.answer(words(3 + number, 200 + number), 6, logit_bias={number: 100})
        assert answer.reply == [number] * 6
        return answer

    with ThreadPoolExecutor(4) as clients:
        assert len(list(clients.map(ask, range(24)))) == 24


def test_model_joins_the_batch_under_either_of_its_names(server):
    with server.post(prompt="w1", stream=True, max_tokens=10**6) as running:
        assert running.readline()
        server.ask(words(5, 72), 2, model=str(server.log.with_name("model")))
    server.at_rest()


def test_penalty_sees_the_tokens_that_were_cached(server):
    prompt, options = words(15, 70), {"presence_penalty": 5.0, "seed": 1}
    first, second = (server.answer(prompt, 5, **options) for _ in range(2))
    assert (first.cached, second.cached) == (0, 14)
    assert first.reply == second.reply
    assert not set(first.reply) & set(prompt)


def test_statistics_and_the_log_give_the_sizes(server):
    server.ask(words(40, 71), 2)
    stats = server.stats()
    assert 0 < stats["used_bytes"] <= stats["pool_bytes"] < stats["limit_bytes"]
    assert stats["waiting"] == 0
    assert f"the paged cache, of at most {stats['limit_bytes']} bytes" in server.log.read_text()


@pytest.mark.parametrize(
    ("kind", "noise", "flags"),
    [
        ("dense", 2.0, ()),
        ("dense", 0.1, ("--no-paged",)),
        ("windowed", 0.1, ()),
        ("hybrid", 0.0, ()),
        ("hybrid", 0.3, ()),
        ("shared keys", 0.1, ()),
    ],
)
def test_drafting_server_holds_a_conversation(tmp_path, kind, noise, flags):
    with serve(tmp_path, kind, *flags, draft_noise=noise) as server:
        prompt = words(50, 0)
        for turn, count in enumerate((9, 1, 100, 6)):
            answer = server.ask(prompt, count)
            assert turn == 0 or answer.cached >= len(prompt) - 6
            prompt = prompt + answer.reply + words(4, turn)


def test_other_model_or_adapter_shares_nothing(tmp_path):
    other, adapted = shaken(build("dense"), 1.0), build("dense")
    lora = {"rank": 2, "scale": 20.0, "dropout": 0.0, "keys": ["self_attn.k_proj"]}
    linear_to_lora_layers(adapted, 2, lora)
    weights = [(n, x + 0.1) for n, x in tree_flatten(adapted.parameters()) if "lora" in n]
    adapted.load_weights(weights, strict=False)
    (adapter := tmp_path / "adapter").mkdir()
    mx.save_safetensors(str(adapter / "adapters"), dict(weights))
    settings = {"num_layers": 2, "lora_parameters": lora}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    ways = [
        (build("dense"), {}),
        (other, {"model": saved(tmp_path / "other", model=other)}),
        (adapted, {"adapters": str(adapter), "model": str(tmp_path / "model")}),
    ]
    with serve(tmp_path, "dense") as server:
        for cached in (0, 39):
            for stock, way in ways:
                assert server.answer(words(40, 0), 3, **way).check(stock).cached == cached


@both_ways
def test_model_that_was_saved_again_shares_nothing(tmp_path, way):
    other = {"model": saved(tmp_path / "other")}
    with serve(tmp_path, "dense") as server:
        server.ask(words(40, 0), 3, **way)
        for changes in ({}, {"num_key_value_heads": 1}):
            server.answer([1], 1, **other)
            server.stock = shaken(small("qwen3", **changes), 1.0)
            saved(tmp_path / "model", model=server.stock, **changes)
            assert server.ask(words(40, 0), 3, **way).cached == 0


@both_ways
def test_state_is_kept_after_the_message_of_a_tool(tmp_path, way):
    name, changes = KINDS["hybrid"]
    folder = saved(tmp_path / "model", name, thinks=True, **changes)
    messages, prompt = [], []
    with serving(folder, tmp_path / "log") as server:
        for turn in range(3):
            messages.append({"role": "tool", "content": text_of(words(70, turn))})
            prompt += words(70, turn)
            body = {"messages": messages, "max_tokens": 3, "logprobs": True} | way
            with server.post("chat/completions", **body) as reply:
                answer = Answer([*prompt, THINK, 1], json.load(reply))
            assert answer.check(build("hybrid")).cached == 70 * turn


@both_ways
def test_byte_limit_of_the_prompt_cache_counts_a_shared_prefix_once(tmp_path, way):
    with serve(tmp_path, "dense", "--prompt-cache-bytes", 600 * TOKEN) as server:
        server.ask(words(323, 0), 2, **way)
        prompts = [words(320, 0) + words(5, seed) for seed in range(6)]
        assert min(one.cached for one in server.ask_together(prompts, 20, **way)) >= 320
        for seed in (1, 2):
            server.ask(words(280, seed), 2, **way)
        server.at_rest()
        assert server.stats()["used_bytes"] <= 600 * TOKEN
        assert server.ask(prompts[0], 2, **way).cached == 0


@pytest.mark.long
@pytest.mark.parametrize("kind", ["dense", "windowed", "hybrid"])
def test_requests_beyond_the_budget_take_turns(tmp_path, kind):
    limit = 700 * TOKEN
    with serve(tmp_path, kind, "--kv-memory", limit, "--prefill-step-size", 64) as server:
        server.ask_together([words(350, seed) for seed in range(10)], 4)
        assert server.stats()["recomputed_tokens"] == 0
        # They all fit at first, and then outgrow the budget together.
        server.ask_together([words(10, seed) for seed in range(20, 26)], 280)
        assert server.stats()["recomputed_tokens"] > 0
        assert limit / 2 < server.at_rest()["most pool bytes"] <= limit


@both_ways
def test_request_that_can_never_fit_is_refused_with_the_sizes(tmp_path, way):
    limit = 300 * TOKEN
    with serve(tmp_path, "dense", "--kv-memory", limit) as server:
        status, error = server.refusal(prompt=text_of(words(301, 0)), **way)
        assert (status, server.stats()["used_bytes"]) == (413, 0)
        assert "301 tokens need" in error
        assert f"kv_memory is {limit} bytes" in error
        status, error = server.refusal(prompt=text_of(words(150, 1)), max_tokens=200, **way)
        assert status == 413
        assert f"kv_memory is {limit} bytes" in error
        server.ask(words(150, 2), 20, **way)
        for _ in range(2):  # The longest that fits does so when it is cached, too.
            server.ask(words(208, 3), 2, **way)
        assert server.refusal(prompt=text_of(words(209, 3)), **way)[0] == 413


def test_request_that_hangs_up_while_it_waits_is_forgotten(tmp_path):
    with serve(tmp_path, "dense", "--decode-concurrency", 1, "--prompt-concurrency", 1) as server:
        with server.post(prompt="w1", stream=True, max_tokens=50_000) as running:
            assert running.readline()
            server.hang_up(0, prompt="w2")
            seen = [server.stats()["waiting"]]
            while seen[-1] and len(seen) < 600:
                time.sleep(0.1)
                seen.append(server.stats()["waiting"])
            assert (seen[0], seen[-1]) == (1, 0)
            assert server.inside()["holds"] <= 1
        server.ask([3], 2)


@pytest.mark.long
def test_ten_thousand_requests_leave_memory_flat(tmp_path):
    def ask(seed):
        return server.answer(words(20, seed % 3) + words(1 + seed % 9, seed), 1)

    states = []
    with serve(tmp_path, "dense") as server, ThreadPoolExecutor(16) as clients:
        for seeds in (range(1000), range(1000, 10_000)):
            for answer in list(clients.map(ask, seeds))[::200]:
                answer.check(server.stock)
            states.append(server.at_rest() | server.stats())
    first, last = states
    assert last["sequences"] <= 10
    assert last["replayed steps"] > first["replayed steps"] + 100
    assert last["objects"] < first["objects"] + 1000
    assert last["other bytes"] < first["other bytes"] + 64 * VOCABULARY * 4
    assert last["most pool bytes"] <= 2 * first["most pool bytes"]


@pytest.mark.parametrize("kind", ["dense", "windowed", "hybrid"])
def test_4_bit_pools_serve_a_crowd_within_a_small_budget(tmp_path, kind):
    limit = 700 * TOKEN
    flags = "--paged", "--kv-bits", 4, "--kv-group-size", 32, "--kv-memory", limit
    with serve(tmp_path, kind, *flags) as server:
        server.ask_together([words(40, 1) + words(5, seed) for seed in range(3)], 19)  # Exact.
        prompts = [words(600, 2) + words(30 * seed + 1, seed) for seed in range(6)]
        with ThreadPoolExecutor(6) as clients:
            answers = list(clients.map(lambda one: server.answer(one, 40), prompts))
        for one in answers:
            right = logprobs_without_a_cache(server.stock, one.prompt, one.reply)
            errors = right[mx.arange(40), mx.array(one.reply)] - mx.array(one.logprobs)
            assert 0 < errors.abs().mean() < 0.05
        first, again = (server.answer(prompts[0][::-1], 20) for _ in range(2))
        assert again.cached == len(prompts[0]) - 1
        assert again.logprobs == pytest.approx(first.logprobs, abs=1e-3)
        assert server.stats()["pool_bytes"] <= limit
        server.at_rest()
