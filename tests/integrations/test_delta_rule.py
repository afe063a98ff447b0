"""The rule for gated delta layers, on mlx-lm's graphs for every device, and on some near misses."""

import importlib

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.generate import BatchGenerator
from mlx_lm.models import gated_delta, qwen3_5
from mlx_lm.models.cache import ArraysCache, make_prompt_cache

from architectures import build, decode, decode_without_a_cache, if_reliable
from helpers import normal, primitives
from mlx_fused import accelerate
from small_models import assert_close, tokens
from versions import skip_old_mlx_lm

USERS = ["qwen3_5", "qwen3_next", "olmo_hybrid", "kimi_linear", "kimi_k3", "bailing_moe_v3"]
LAYERS = 3  # The gated delta ones of the small Qwen3.5.


def fused_if_right(model):
    mx.eval(expected := decode_without_a_cache(model))
    report = accelerate(model, tune=False)
    got, graph = decode(model)
    assert_close(got, expected)
    assert graph["GatedDelta"] == report.rules["gated_delta"]
    return report, graph


@pytest.mark.parametrize("name", [*map(if_reliable, USERS)])
def test_every_user_of_the_gated_delta_rule_is_fused(device, name):
    report, graph = fused_if_right(build(name))
    assert (graph["GatedDelta"] >= 3, graph["Convolution"]) == (True, 0)
    assert f"{graph['GatedDelta']} gated delta layers fused" in str(report)


def test_steps_of_up_to_16_tokens_are_fused_and_longer_ones_are_not(backend):
    model = build("qwen3_5", linear_num_key_heads=2)
    mx.eval(expected := model(whole := tokens(2, 38)))
    accelerate(model, tune=False)
    cache, logits = make_prompt_cache(model), []
    for start, end, count in ((0, 1, LAYERS), (1, 18, 0), (18, 34, LAYERS), (34, 38, LAYERS)):
        logits.append(model(whole[:, start:end], cache=cache))
        assert primitives(logits[-1]).count("GatedDelta") == count
        mx.eval(logits, [one.state for one in cache])
    assert_close(mx.concatenate(logits, axis=1), expected)


@pytest.mark.parametrize("paged", [False, True])
def test_mlx_lm_s_own_batches_are_fused_once_they_decode(device, paged):
    accelerate(model := build("qwen3_5"), paged=paged, tune=False)
    generator = BatchGenerator(model, stream=mx.default_stream(mx.default_device()))
    generator.insert([[1, 2, 3, 4], [5, 6]], [9, 9])
    while len(generator.next()[1]) < 2:
        pass
    batch = generator._generation_batch
    assert primitives(model(tokens(2, 1), cache=batch.prompt_cache)).count("GatedDelta") == LAYERS
    generator.close()


@pytest.fixture
def as_on_metal(monkeypatch):
    """mlx-lm builds its custom kernel. Without Metal, MLX makes such a node only in an export."""

    def in_an_export(kernel):
        def call(**options):
            made = []

            def trace(x):
                made.extend(kernel(**options))
                return x + 1

            mx.export_function(lambda _: None, trace, mx.zeros(1))
            return made

        return call

    if not mx.metal.is_available():
        with monkeypatch.context() as patch:
            patch.setattr(mx.metal, "is_available", lambda: True)
            spec = importlib.util.find_spec(gated_delta.__name__)
            spec.loader.exec_module(with_kernels := importlib.util.module_from_spec(spec))
        for name, kernel in vars(with_kernels).items():
            if name.startswith("_gated_delta_kernel") and getattr(gated_delta, name) is None:
                monkeypatch.setattr(gated_delta, name, in_an_export(kernel))
        # The function that chooses between the two asks MLX about the device.
        device = type("Metal", (), {"is_available": staticmethod(lambda: True)})
        proxy = type("Core", (), {"__getattr__": lambda _, name: getattr(mx, name)})()
        proxy.metal, proxy.gpu = device, mx.default_device()
        return lambda: monkeypatch.setattr(gated_delta, "mx", proxy)
    return lambda: None


@skip_old_mlx_lm("comes with an MLX that cannot build a Metal kernel's node without Metal")
@pytest.mark.parametrize(
    ("name", "changes"),
    [("qwen3_5", {}), ("qwen3_5", {"linear_key_head_dim": 128}), ("kimi_linear", {})],
    ids=["plain", "packed", "a gate for each feature"],
)
def test_graph_that_mlx_lm_builds_on_metal_is_fused(as_on_metal, name, changes):
    model = build(name, **changes)
    mx.eval(expected := decode_without_a_cache(model))
    as_on_metal()
    assert "CustomKernel" in primitives(model(tokens(1, 1), cache=make_prompt_cache(model)))
    assert accelerate(model, tune=False).rules["gated_delta"] == LAYERS
    got, graph = decode(model)
    assert graph["CustomKernel"] == 0
    assert_close(got, expected)


def norms(q_gain=0.1, k_gain=0.2, q_eps=0.01, k_eps=0.01, weight=None):
    return lambda q, k, **_: (
        q_gain * mx.fast.rms_norm(q, weight, q_eps),
        k_gain * mx.fast.rms_norm(k, None, k_eps),
    )


def decay(formula):
    return lambda A_log, a, dt_bias: mx.exp(formula(mx.exp(A_log), a, dt_bias))


def gated(formula):
    return lambda self, x, gate: formula(mx.fast.rms_norm(x, self.weight, self.eps), gate)


NORM = qwen3_5.RMSNormGated
FITTING = {
    "other gains and epsilons": (qwen3_5, "normalize_qk", norms()),
    "a sigmoid gate": (NORM, "__call__", gated(lambda x, z: mx.sigmoid(z) * x)),
    "a bounded decay": (
        gated_delta,
        "compute_g",
        decay(lambda r, a, b: -2 * mx.sigmoid((b + a) * r)),
    ),
}
NEARLY = {
    "two epsilons": (qwen3_5, "normalize_qk", norms(k_eps=0.5)),
    "a weight on the queries": (qwen3_5, "normalize_qk", norms(weight=normal(32))),
    "queries for keys": (qwen3_5, "normalize_qk", lambda q, k, **_: norms()(k, q)),
    "no norm": (qwen3_5, "normalize_qk", lambda q, k, **_: (q, k)),
    "another activation": (nn, "silu", nn.gelu),
    "a bias after the softplus": (
        gated_delta,
        "compute_g",
        decay(lambda r, a, b: -r * (nn.softplus(a) + b * b)),
    ),
    "a rate in reverse": (
        gated_delta,
        "compute_g",
        lambda A, a, b: mx.exp(-mx.exp(A)[::-1] * nn.softplus(a + b)),
    ),
    "a rate for all heads": (
        gated_delta,
        "compute_g",
        lambda A, a, b: mx.exp(-mx.exp(A[0]) * nn.softplus(a + b)),
    ),
    "the gate before the norm": (
        NORM,
        "__call__",
        lambda self, x, z: mx.fast.rms_norm(x * nn.silu(z), self.weight, self.eps),
    ),
    "a gate for each head": (NORM, "__call__", gated(lambda x, z: mx.sigmoid(z[..., :1]) * x)),
    "a norm of all heads": (
        NORM,
        "__call__",
        lambda self, x, z: (
            nn.silu(z)
            * mx.fast.rms_norm(x.flatten(2), mx.tile(self.weight, 4), self.eps).reshape(z.shape)
        ),
    ),
}


@skip_old_mlx_lm("writes these parts out in its layer")
@pytest.mark.parametrize("name", [*FITTING, *NEARLY])
def test_changed_layer_is_fused_only_if_the_op_has_it(device, monkeypatch, name):
    monkeypatch.setattr(*(FITTING | NEARLY)[name])
    report, graph = fused_if_right(build("qwen3_5"))
    assert graph["GatedDelta"] == LAYERS * (name in FITTING)
    assert ("gated_delta" in report.left_to_stock) == (name in NEARLY)


def test_float32_norms_and_gates_in_a_16_bit_model_are_fused(device):
    def made(dtype):
        model = build("qwen3_5")
        model.set_dtype(mx.bfloat16)
        model.set_dtype(dtype)
        for layer in model.layers[:LAYERS]:
            own = layer.linear_attn
            own.A_log, own.dt_bias = own.A_log.astype(mx.float32), own.dt_bias.astype(mx.float32)
            own.norm.set_dtype(mx.float32)
        return model

    accelerate(model := made(mx.bfloat16), tune=False)
    got, graph = decode(model)
    assert graph["GatedDelta"] == LAYERS
    assert_close(got, decode_without_a_cache(made(mx.float32)), 0.1)


def test_old_state_and_the_recurrence_s_own_result_keep_their_values(device, monkeypatch):
    results, stock = [], NORM.__call__
    monkeypatch.setattr(NORM, "__call__", lambda *a: (results.append(a[1]), stock(*a))[1])

    def play(model):
        cache = make_prompt_cache(model)
        mx.eval(model(tokens(1, 3), cache=cache))
        old = list(cache[0].cache)
        mx.eval(model(tokens(1, 1), cache=cache))
        return [*old, *cache[0].cache, results[-LAYERS]]

    expected = play(model := build("qwen3_5"))
    assert accelerate(model, tune=False).rules["gated_delta"] == LAYERS
    for got, right in zip(play(model), expected, strict=True):
        assert_close(got, right)


@skip_old_mlx_lm("writes these parts out in its layer")
@pytest.mark.parametrize("is_tied", [True, False], ids=["Q and K", "two recurrences"])
@pytest.mark.usefixtures("exact_memory")
def test_convolution_that_is_used_twice_neither_crashes_nor_leaks(device, is_tied):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Conv1d(32, 32, 4, groups=32, bias=False) for _ in range(3)]

        def make_cache(self):
            return [ArraysCache(5)]

        def __call__(self, ids, cache):
            x, own, heads = mx.sin(ids[..., None] * mx.arange(32.0)), cache[0], []
            for i, conv in enumerate(self.layers):
                both = mx.concatenate([mx.ones((1, 3, 32)) if own[i] is None else own[i], x], 1)
                own[i] = mx.contiguous(both[:, -3:])
                heads.append(nn.silu(conv(both))[:, :, None])
            q, k = norms()(heads[0], heads[1 - is_tied])
            total, gates, one = 0, x[..., 1:2], mx.ones(1)
            for i in (3, 4)[: 2 - is_tied]:
                y, own[i] = gated_delta.gated_delta_update(
                    q, k, heads[2], gates, gates, one, one, own[i]
                )
                total += nn.silu(x[:, :, None]) * mx.fast.rms_norm(y, mx.ones(32), 1e-6)
            return total

    def play(steps):
        cache = model.make_cache()
        for step in range(steps):
            out = model(tokens(1, 1, step + 1), cache)
            mx.eval(cache[0][0])
            mx.eval(out, cache[0].cache)
        mx.synchronize()
        return out

    model = Layer()
    expected = play(3)
    assert accelerate(model, tune=False).rules["gated_delta"] == 1 - is_tied
    assert_close(play(3), expected)
    before = mx.get_active_memory()
    play(50)
    assert mx.get_active_memory() - before < 32 * 32 * 4 * 10
