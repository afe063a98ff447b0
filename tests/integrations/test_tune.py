"""accelerate leaves out a kernel that is clearly slower than stock MLX on the user's device."""

import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import cache as caches

import probe
from architectures import build, serve, serve_without_a_cache
from helpers import primitives
from mlx_fused import accelerate
from mlx_fused._integrations.mlx_lm.startup import attention, gate, tune
from mlx_fused._integrations.mlx_lm.startup.use import Race
from small_models import LAYERS, assert_close, small, tokens

pytestmark = pytest.mark.usefixtures("fresh_checks")

SLOWER = "stock MLX is faster on this device"
CACHES = {
    "dense": lambda: caches.BatchKVCache([1, 0]),
    "8-bit": partial(caches.QuantizedKVCache, 32, 8),
    "4-bit": partial(caches.QuantizedKVCache, 32, 4),
}
KERNELS = {"rope": "RopeCache", "attention": "PagedAttention"}


def launches(model, kind):
    cache = model.make_cache() if kind == "paged" else [CACHES[kind]() for _ in model.layers]
    for length in (3, 1):
        mx.eval(model(tokens(2, length), cache=cache))
    names = primitives(model(tokens(2, 1), cache=cache))
    return {kernel: names.count(name) for kernel, name in KERNELS.items()}


@pytest.fixture
def slow(monkeypatch):
    """The CPU passes for a GPU, on which the pairs of a kernel and a cache in this set are slow."""
    pairs, run = set(), tune._run

    def timed(use, race):
        is_slow = (use.kernel, use.cache) in pairs
        choice = "stock" if is_slow else "ours"
        return replace(run(use, race), ours=30.0 if is_slow else 10.0, stock=10.0, choice=choice)

    monkeypatch.setattr(tune, "on_gpu", lambda: True)
    monkeypatch.setattr(tune, "_run", timed)
    monkeypatch.setattr(attention, "_RACE_KEYS", 64)
    monkeypatch.setattr(mx.cuda, "is_available", lambda: False)
    with mx.stream(mx.cpu):
        yield pairs


@pytest.mark.parametrize("kind", ["paged", *CACHES])
@pytest.mark.parametrize("kernel", KERNELS)
def test_slow_kernel_is_left_out_on_that_cache_alone(slow, kernel, kind):
    slow.add((kernel, kind))
    model = small()
    report = accelerate(model, paged=True)
    choices = {(one.kernel, one.cache): one.choice for one in report.tuning if one.cache}
    every = list(itertools.product(KERNELS, ["paged", *CACHES]))
    assert choices == {pair: "stock" if pair in slow else "ours" for pair in every}
    for pair in every:
        assert launches(model, pair[1])[pair[0]] == LAYERS * (pair not in slow)
    assert f"{kernel}, {kind} cache, 4 and 2 heads of 32" in str(report)
    assert str(report).count("ours 30.0 us, stock 10.0 us; uses stock") == 1
    reasons = report.skipped if kernel == "rope" else report.stock_attention
    assert [*reasons.values()] == [SLOWER] * LAYERS * (kind == "paged")
    assert_close(serve(model), serve(small()))


def test_layer_that_loses_twice_on_its_usual_cache_keeps_our_kernels_for_the_others(slow):
    slow.update({("rope", "dense"), ("attention", "dense")})
    report = accelerate(model := small())
    assert (report.fused, report.attention) == ([], [])
    assert launches(model, "dense") == dict.fromkeys(KERNELS, 0)
    assert launches(model, "8-bit") == dict.fromkeys(KERNELS, LAYERS)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("gpt_oss", {"head_dim": 32}), ("deepseek_v3", {"kv_lora_rank": 64, "qk_rope_head_dim": 32})],
    ids=["windows and sinks", "MLA"],
)
def test_4_bit_pools_are_raced_with_their_recent_ones(slow, name, changes):
    slow.add(("attention", "paged"))
    report = accelerate(build(name, **changes), paged=True, kv_bits=4, kv_group_size=32)
    assert {one.kernel for one in report.tuning if one.cache == "paged"} >= {"attention"}
    assert report.paged
    assert set(report.stock_attention.values()) == {SLOWER}


LAYER_KERNELS = {
    "experts": "Experts",
    "route": "Route",
    "gated_delta": "GatedDelta",
    "add_rms_norm": "AddRmsNorm",
}


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
def test_slow_kernel_of_a_layer_is_left_out_and_the_others_stay(slow, kernel):
    slow.add((kernel, ""))
    report = accelerate(model := build("qwen3_5_moe"), paged=True)
    assert {one.kernel for one in report.tuning if one.choice == "stock"} == {kernel}
    assert report.left_to_stock == {kernel: SLOWER}
    graph = primitives(model(tokens(1, 1), cache=model.make_cache()))
    gone = {kernel, "route"} if kernel == "experts" else {kernel}
    assert {name for name, node in LAYER_KERNELS.items() if node not in graph} == gone
    assert_close(serve(model), serve_without_a_cache(build("qwen3_5_moe")))


def test_experts_that_are_slow_only_for_many_tokens_are_kept_for_few(slow, monkeypatch):
    def timed(use, race):
        choice = "stock" if getattr(use, "has_many_tokens", False) else "ours"
        return tune.Timing(use.kernel, use.cache, race.shape, 1.0, 1.0, choice)

    monkeypatch.setattr(tune, "_run", timed)
    accelerate(model := build("qwen3_moe"))
    counts = [primitives(model(tokens(rows, 1))).count("Experts") for rows in (4, 5)]
    assert counts == [2, 0]


def test_no_race_has_a_quantized_row_that_mlx_reads_past_on_cuda(slow, monkeypatch):
    model, product, sizes = build("qwen3_5_moe"), mx.gather_qmm, set()
    nn.quantize(model, 32, 4)
    run = tune._run

    def noted(x, *args, **kwargs):
        sizes.add(x.shape[-1])
        return product(x, *args, **kwargs)

    def timed(use, race):
        with monkeypatch.context() as patch:
            patch.setattr(mx, "gather_qmm", noted)
            race.stock()
        return run(use, race._replace(ours=tuple, stock=tuple))

    monkeypatch.setattr(tune, "_run", timed)
    assert {"experts", "linear"} <= {one.kernel for one in accelerate(model).tuning}
    assert min(sizes) == 3 * 128


def test_without_tuning_nothing_is_timed_or_left_out(slow):
    slow.add(("attention", "paged"))
    report = accelerate(model := small(), paged=True, tune=False)
    assert (report.tuning, launches(model, "paged")["attention"]) == ([], LAYERS)
    with pytest.raises(TypeError, match="tune must be a bool, but got str"):
        accelerate(model, tune="no")


def test_nothing_is_timed_on_the_cpu():
    with mx.stream(mx.cpu):
        assert accelerate(small(), paged=True).tuning == []


@pytest.mark.parametrize(
    ("ours", "stock", "choice"),
    [
        pytest.param([12], [10], "ours", id="a little slower"),
        pytest.param([13], [10], "stock", id="clearly slower"),
        pytest.param([90] * 20 + [8], [10], "ours", id="disturbed for a long time"),
        pytest.param([20], [90, 10, 10], "stock", id="stock is disturbed"),
        pytest.param([30, 90], [10, 40, 90], "ours", id="both are disturbed"),
        pytest.param([1e6], [10], "stock", id="hopeless"),
    ],
)
def test_choice_withstands_noise_and_takes_little_time(monkeypatch, ours, stock, choice):
    now = [0.0]

    def step(microseconds):
        now[0] += next(microseconds) / 1e6
        return ()

    steps = (partial(step, itertools.cycle(own)) for own in (ours, stock))
    monkeypatch.setattr(tune, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    use = SimpleNamespace(kernel="any", cache="", has_to_win=lambda: False)
    assert tune._run(use, Race("", 1, *steps)).choice == choice
    assert now[0] < 0.1 + 3 * max(ours) / 1e6


def wide_vocabulary():
    nn.quantize(model := small(vocab_size=16_416), 32, 4)
    return model


def large_experts():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}
    return small("qwen3_moe", hidden_size=1024, **sizes)


@pytest.mark.parametrize("name", ["cuda", "cpu"])
@pytest.mark.parametrize(
    ("make", "node", "lost"), [(wide_vocabulary, "Linear", 1), (large_experts, "Experts", LAYERS)]
)
def test_cuda_does_not_race_what_is_known_to_lose(monkeypatch, name, make, node, lost):
    raced, backend = [], type("Backend", (), {"name": name})
    monkeypatch.setattr(gate, "default_backend", lambda: backend)
    monkeypatch.setattr(tune, "time_uses", lambda uses: raced.extend(uses) or {})
    with mx.stream(mx.cpu):
        mx.eval(expected := (model := make())(tokens(2, 4)))
        accelerate(model)
        results = model(tokens(1, 1)), model(tokens(2, 4))
        one, many = (primitives(result).count(node) for result in results)
        assert one - many == lost * (name == "cuda")
        assert any(use.loses_on_cuda() for use in raced) == (name == "cpu")
        assert_close(results[1], expected)


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel_that_the_gpu_runs_a_thousand_times_over_is_left_out(kernel):
    if not mx.is_available(mx.Device(mx.gpu)):
        pytest.skip("MLX has no GPU here")
    model = small()
    with probe.probing(f"slow {kernel}"):
        accelerate(model, paged=True)
    assert launches(model, "dense")[kernel] == 0
    assert_close(serve(model), serve(small()))
