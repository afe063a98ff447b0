"""The router, the experts and the gated delta step in graphs. test_cases.py checks their values."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.switch_layers import SwitchGLU

from helpers import address, distance, huge, normal, refused, same_bits
from mlx_fused import add_rms_norm, gated_delta_step, moe
from mlx_fused._tools.families.delta import oracle


def route_arguments(tokens=3):
    return {"logits": normal(tokens, 12), "top_k": 2}


def experts_arguments(tokens=3):
    gate, up, down = (mx.quantize(normal(4, 64, 64, seed=seed) / 8) for seed in range(3))
    indices = mx.arange(2 * tokens).reshape(-1, 2) % 4
    arrays = {"x": normal(tokens, 64), "indices": indices, "weights": normal(tokens, 2)}
    return arrays | {"gate": gate, "up": up, "down": down}


def delta_arguments(tokens=3):
    shapes = {
        "qkv": (2, tokens, 32),
        "a": (2, tokens, 2),
        "b": (2, tokens, 2),
        "z": (2, tokens, 16),
    }
    shapes |= {"conv_state": (2, 3, 32), "state": (2, 2, 8, 8), "conv_weight": (32, 4)}
    shapes |= {"A_log": (2,), "dt_bias": (2,), "norm_weight": (8,)}
    arrays = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    return arrays | {"key_heads": 1}


def norm_arguments(tokens=3):
    return {"x": normal(tokens, 8), "residual": normal(tokens, 8), "weight": normal(8), "eps": 0.1}


ARGUMENTS = {
    moe.route: route_arguments,
    moe.experts: experts_arguments,
    gated_delta_step: delta_arguments,
    add_rms_norm: norm_arguments,
}
FORWARD_ONLY = pytest.mark.parametrize("op", [*ARGUMENTS][:3], ids=lambda op: op.__name__)


def listed(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


@FORWARD_ONLY
@pytest.mark.parametrize("shapeless", [False, True])
def test_compiled_call_gives_the_same_bits_at_any_number_of_tokens(backend, op, shapeless):
    compiled = mx.compile(lambda arguments: op(**arguments), shapeless=shapeless)
    for arguments in map(ARGUMENTS[op], (3, 5)):
        assert all(map(same_bits, listed(compiled(arguments)), listed(op(**arguments))))


@pytest.mark.parametrize(
    ("op", "change"),
    [
        (moe.route, {"scale": 2.0}),
        (moe.experts, {"activation": "relu2"}),
        (gated_delta_step, {"beta_scale": 2.0}),
    ],
)
def test_compiler_does_not_merge_calls_that_differ_in_a_setting(device, op, change):
    both = mx.compile(lambda x: [listed(op(**x | own))[-1] for own in ({}, change)])
    assert distance(*both(ARGUMENTS[op]())) > 1e-3


def test_compiler_does_not_merge_calls_whose_arrays_have_other_places(device):
    def both(logits, vector):
        return [moe.route(logits, 2, **{name: vector})[1] for name in ("bias", "expert_scale")]

    assert distance(*mx.compile(both)(normal(3, 12), normal(12))) > 1e-3


@FORWARD_ONLY
def test_gradients_and_vmap_are_refused_in_plain_words(op):
    arguments = ARGUMENTS[op]()
    name, first = next(iter(arguments.items()))

    def loss(x):
        return listed(op(**arguments | {name: x}))[-1].sum()

    with pytest.raises(ValueError, match="made for decoding, so it does not support grad"):
        mx.grad(loss)(first)
    with pytest.raises(ValueError, match="does not support vmap"):
        mx.vmap(loss)(first[None])


@pytest.mark.parametrize("mode", [None, "affine", "mxfp4"])
def test_experts_take_mlx_lm_s_layers_as_they_are(device, mode):
    layer, x, indices = SwitchGLU(64, 96, 4, bias=True), normal(3, 64), mx.array([[0, 3]] * 3)
    layer.down_proj.bias = normal(4, 64)
    if mode:
        nn.quantize(layer, 32, 4, mode=mode)
    got = moe.experts(x, indices, None, layer.gate_proj, layer.up_proj, layer.down_proj)
    with mx.stream(mx.cpu):
        assert distance(got, layer(x, indices).sum(-2)) < 1e-4


def test_experts_copy_no_weight(device):
    both = mx.quantize(normal(16, 1024, 256))
    gate, up = ([x[:, half : half + 512] for x in both] for half in (0, 512))
    down, x, indices = mx.quantize(normal(16, 256, 512)), normal(256), mx.array([1, 15])
    mx.eval(gate, up, down, x, indices)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(moe.experts(x, indices, None, gate, up, down))
    assert mx.get_peak_memory() - before < down[0].nbytes / 16


def test_state_is_updated_in_place_only_if_nobody_else_holds_it(backend):
    arguments = delta_arguments()
    held, spare = arguments["state"], arguments["state"] + 0
    mx.eval(expected := gated_delta_step(**arguments), spare)
    assert same_bits(held, delta_arguments()["state"])
    mx.synchronize()
    place, got = address(spare), gated_delta_step(**arguments | {"state": spare})
    del spare
    assert all(map(same_bits, got, expected))
    assert address(got[2]) == place != address(held)


def test_error_does_not_grow_over_10_000_steps(backend):
    arguments = delta_arguments(10_000) | {"A_log": mx.array([-9.0, -3.0])}
    exact = {name: np.array(x, np.float64) for name, x in arguments.items()}
    right, _, right_state = oracle.step(exact, {"key_heads": 1}, np.ones((2, 10_000), bool))
    results, states = [], {}
    for first in range(0, 10_000, 250):
        own = {name: arguments[name][:, first : first + 250] for name in ("qkv", "a", "b", "z")}
        out, states["conv_state"], states["state"] = gated_delta_step(**arguments | own | states)
        results.append(np.array(out))
    errors = np.abs(np.concatenate(results, 1) - right.reshape(2, 10_000, -1))
    assert errors[:, -1000:].mean() < 2 * errors[:, :1000].mean() < 1e-6
    assert np.abs(np.array(states["state"]) - right_state).max() < 1e-5


WORDS, SCALES, BIASES = experts_arguments()["up"]
PLAIN = normal(64, 64)
BAD = {
    moe.route: [
        ({"logits": mx.array(1.0)}, "logits must have a last axis of 1 to 2048 experts"),
        ({"logits": huge(1, 2049)}, "logits must have a last axis of 1 to 2048 experts"),
        ({"logits": mx.zeros((3, 12), mx.int32)}, "logits must be float32, float16 or bfloat16"),
        ({"top_k": 0}, "top_k must be from 1 to"),
        ({"top_k": 13}, "top_k must be from 1 to 12, but got 13"),
        ({"top_k": 4, "groups": 4, "top_groups": 1}, "top_k must be from 1 to 3"),
        ({"groups": 5}, "groups must divide the 12 experts"),
        ({"groups": 3, "top_groups": 4}, "top_groups must be from 1 to 3"),
        ({"groups": 12}, "group_top must be from 1 to 1"),
        ({"score": "relu"}, "score must be one of 'softmax', 'sigmoid', 'sqrt_softplus'"),
        ({"bias": normal(11)}, r"bias must have shape \(12\)"),
        ({"expert_scale": mx.arange(12)}, "expert_scale must be float32"),
        ({"scale": float("inf")}, "scale must be finite"),
        ({"eps": -1}, "eps must be finite and not negative"),
        ({"dropped_score": float("nan")}, "dropped_score must be finite"),
    ],
    moe.experts: [
        ({"x": mx.array(1.0)}, r"x must have shape \[..., width\]"),
        ({"x": normal(3, 48)}, "up must be what mx.quantize makes of rows of 48 features"),
        ({"x": normal(3, 32)}, "down must have its weight in rows of"),
        ({"x": normal(3, 64, dtype=mx.float16)}, "up must have its scales in float16"),
        ({"indices": normal(3, 2)}, "indices must be int32"),
        ({"indices": mx.zeros((2, 2), mx.int32)}, "indices must have shape"),
        ({"indices": mx.zeros((3, 0), mx.int32)}, "indices must have shape"),
        ({"weights": normal(3, 3)}, "weights must have shape"),
        ({"residual": normal(64)}, "residual must have shape"),
        ({"up": WORDS}, "up must have its weight in float32"),
        ({"up": (WORDS, SCALES)}, "up must have its scales in uint8"),
        ({"up": (WORDS, None, BIASES)}, "up must have scales"),
        ({"up": (WORDS, SCALES, BIASES[:, :, :0])}, "up must be what mx.quantize makes"),
        (
            {"up": (WORDS[0], SCALES[0], BIASES[0])},
            r"up must have shape \[experts, hidden, width\]",
        ),
        ({"up": normal(0, 64, 64)}, "up must not be empty"),
        ({"gate": (WORDS[:3], SCALES, BIASES)}, "gate must have its weight in rows of"),
        ({"gate": normal(4, 64, 32)}, "gate must take 64 features"),
        ({"down": {"scales": SCALES}}, "down must have a weight"),
        ({"down": {"weight": WORDS, "global_scale": SCALES}}, "A key of down must be one of"),
        ({"down": {"weight": normal(4, 64, 64), "bias": normal(64)}}, "down must have its bias"),
        ({"shared": (PLAIN, PLAIN, PLAIN[:9])}, "shared's down must have its weight in rows of"),
        ({"shared_logit": normal(3, 1)}, "shared_logit needs a shared expert"),
        (
            {"shared": (None, PLAIN, PLAIN), "shared_logit": normal(3)},
            "shared_logit must have shape",
        ),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"limit": 0}, "limit must be positive"),
        (
            {"x": huge(2**20, 64), "indices": huge(2**20, 4).astype(mx.int32), "weights": None},
            r"at most 2\^27 hidden features",
        ),
        (
            {
                "x": huge(3, 2**14),
                "gate": None,
                "up": huge(4, 2**20, 2**14),
                "down": huge(4, 2**14, 2**20),
            },
            r"at most 2\^36 products",
        ),
    ],
    gated_delta_step: [
        ({"qkv": normal(2, 32)}, r"qkv must have shape \[sequences, tokens, channels\]"),
        ({"qkv": normal(2, 0, 32)}, "qkv's tokens must be from 1 to 4096"),
        (
            {"qkv": normal(2, 3, 31), "conv_weight": normal(31, 4), "conv_state": None},
            "qkv must have queries",
        ),
        (
            {"qkv": huge(2, 3, 530), "conv_weight": huge(530, 4), "conv_state": None},
            "key size must be from 1 to 256",
        ),
        ({"conv_weight": normal(32, 9)}, "conv_weight's taps must be from 1 to 8"),
        ({"conv_weight": normal(32, 1, 4)}, "conv_weight must have shape"),
        (
            {"conv_weight": normal(32, 4, dtype=mx.float16)},
            "conv_weight must be float32, as qkv is",
        ),
        ({"conv_state": normal(2, 4, 32)}, "conv_state must have shape"),
        ({"a": normal(2, 3, 3)}, "a must have shape"),
        ({"a": normal(2, 3, 2, 8)}, "dt_bias must have shape"),
        ({"b": normal(2, 4, 2)}, "b must have shape"),
        ({"z": normal(2, 3, 8)}, "z must have shape"),
        ({"A_log": normal(3)}, "A_log must have shape"),
        ({"norm_weight": huge(513)}, "norm_weight's size must be from 1 to 512"),
        ({"state": normal(2, 2, 8, 8, dtype=mx.bfloat16)}, "state must be float32"),
        ({"state": normal(1, 2, 8, 8)}, "state must have shape"),
        ({"mask": mx.ones((2, 3))}, "mask must be bool"),
        ({"mask": mx.ones(2, mx.bool_)}, "mask must have shape"),
        ({"key_heads": 3}, "key_heads must divide the 2 value heads"),
        ({"gate": "swish"}, "gate must be one of"),
        ({"qk_eps": -1.0}, "qk_eps must be finite and not negative"),
    ],
    add_rms_norm: [
        ({"x": mx.array(1.0)}, "x must have a last axis"),
        ({"residual": normal(8)}, "residual must have shape"),
        ({"residual": normal(3, 8, dtype=mx.float16)}, "residual must be float32"),
        ({"weight": normal(9)}, "weight must have shape"),
        ({"eps": -1}, "eps must be finite"),
    ],
}


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [pytest.param(op, *one, id=one[1]) for op, own in BAD.items() for one in own],
)
def test_bad_value_is_refused_by_its_name(op, changes, message):
    refused(op, ARGUMENTS[op]() | changes, ValueError, message)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (moe.route, {"top_k": 2.0}, "top_k must be an int"),
        (moe.route, {"score": None}, "score must be a str"),
        (moe.experts, {"up": None}, "up must be an mx.array, the result of mx.quantize"),
        (moe.experts, {"shared": PLAIN}, "shared must be a tuple of gate, up and down"),
        (gated_delta_step, {"qkv": [normal(2, 3, 8)] * 3}, "conv_weight must be a tuple of three"),
    ],
)
def test_wrong_type_is_refused_by_its_name(op, changes, message):
    refused(op, ARGUMENTS[op]() | changes, TypeError, message)
