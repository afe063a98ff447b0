"""Rotary and its constructors."""

import copy
import json
import math
import pickle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import deepseek_v2, hunyuan, hunyuan_v1_dense, internlm3, rope_utils
from transformers import AutoConfig

from helpers import distance, normal, same_bits
from mlx_fused import Rotary
from references.record import CONFIGS, GEMMA_3, LLAMA_3, PHI, RECORD, model

RECORDED = json.loads(RECORD.read_text())


def assert_rotates_as(rotary, rates, gain, axes):
    """Token i turns pair i by about one radian, so that slow pairs are measured as well as fast."""
    rates, pairs = np.array(rates), len(rates)
    steps = np.round(1 / np.where(rates > 0, rates, 1e-6)).astype(np.int64)
    positions = steps if axes is None else np.eye(3, dtype=np.int64)[axes].T * steps
    x = mx.concatenate([mx.ones((pairs, 1, pairs)), mx.zeros((pairs, 1, pairs))], axis=-1)
    got = np.array(rotary(x, mx.array(positions)))[:, 0]
    turned = np.diagonal(got[:, :pairs]) + 1j * np.diagonal(got[:, pairs:])
    np.testing.assert_allclose(turned, gain * np.exp(1j * steps * rates), atol=1e-5, rtol=0)


def assert_same_rotation(a, b, size=128):
    x, positions = normal(3, 2, size), mx.array([1, 700, 90_000])
    assert same_bits(a(x, positions), b(x, positions))


@pytest.mark.parametrize("name", CONFIGS)
def test_from_config_agrees_with_transformers(name):
    config, layer_type = CONFIGS[name]
    assert_rotates_as(Rotary.from_config(config, layer_type=layer_type), **RECORDED[name])


@pytest.mark.parametrize("name", CONFIGS)
def test_from_config_reads_the_file_that_transformers_saves(name, tmp_path):
    config, layer_type = CONFIGS[name]
    AutoConfig.for_model(**copy.deepcopy(config)).save_pretrained(tmp_path)
    assert_rotates_as(Rotary.from_config(tmp_path, layer_type=layer_type), **RECORDED[name])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_from_config_reads_a_file_or_a_folder_in_any_encoding(tmp_path, encoding):
    config = CONFIGS["Llama 3.1"][0] | {"name": "Zo\u00eb"}
    text = json.dumps(config, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_text(text, encoding=encoding)
    for source in (tmp_path, str(tmp_path), tmp_path / "config.json"):
        assert_same_rotation(Rotary.from_config(source), Rotary.from_config(config))


PLAIN = model("unheard_of", 512, 4, rope_theta=1e4)


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (PLAIN, {"traditional": True}, Rotary(128, base=1e4, traditional=True)),
        (PLAIN | {"rope_traditional": True}, {}, Rotary(128, base=1e4, traditional=True)),
        (PLAIN | {"head_dim": None, "rope_scaling": {}}, {}, Rotary(128, base=1e4)),
        (PLAIN | {"partial_rotary_factor": 0}, {}, Rotary(0)),
        (PLAIN, {"layer_type": "sliding_attention"}, Rotary(128, base=1e4)),
        (PLAIN | {"rope_local_base_freq": 1e4}, {}, Rotary(128, base=1e4)),
        (PLAIN | {"model_type": "llama4_text"}, {"layer_type": "full_attention"}, Rotary(0)),
        (
            {"model_type": "gptj", "n_embd": 4096, "n_head": 16, "rotary_dim": 64},
            {},
            Rotary(64, base=1e4),
        ),
    ],
)
def test_from_config_follows_less_common_forms(config, options, expected):
    assert_same_rotation(Rotary.from_config(config, **options), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "xdrope"}}, "rope_type must be one of .* but got 'xdrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "Dynamic NTK .* mlx_fused.rope"),
        ({"use_dynamic_ntk": True}, "Dynamic NTK"),
        ({"rope_scaling": {"factor": 2}}, "has a factor but no rope_type"),
        (
            {"rope_scaling": {"type": "linear", "rope_type": "yarn"}},
            "rope_type is 'yarn', but type",
        ),
        ({"rope_scaling": {"type": "linear"}}, "must give factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor must be a positive number"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        (
            {"rope_scaling": LLAMA_3, "rope_parameters": {"rope_type": "default"}},
            "'default' in rope_parameters, but 'llama3' in rope_scaling",
        ),
        ({"rope_parameters": {"rope_theta": 5e5}}, "rope_theta is 500000.0 .* but 10000.0"),
        ({"rope_scaling": {"type": "longrope", **PHI}}, "long_factor must have 64 elements"),
        ({"rope_scaling": {"mrope_section": [1, 2, 3]}}, "must add up to the 64 pairs"),
        (
            {"model_type": "ernie4_5_vl_moe", "mrope_section": [22, 22, 20]},
            "M-RoPE of ernie4_5_vl_moe",
        ),
        ({"rope_theta": None}, "must give rope_theta"),
        ({"rope_theta": None, "model_type": "llama"}, "must give rope_theta"),
        ({"rope_theta": "10000"}, "rope_theta must be a positive number, but got '10000'"),
        ({"hidden_size": None}, "must give hidden_size"),
        ({"num_attention_heads": 5}, "must give head_dim"),
        ({"head_dim": 63}, "even size, but the config gives 63"),
        ({"partial_rotary_factor": 2}, "at most 1"),
        ({"rope_ratio": 500}, "sets rope_ratio, whose effect"),
        ({"alibi": True}, "no RoPE"),
        (
            GEMMA_3 | {"rope_theta": 1e6},
            "layer_type must be one of full_attention, sliding_attention",
        ),
    ],
)
def test_from_config_names_what_it_will_not_guess(changes, message):
    with pytest.raises(ValueError, match=rf"^\[Rotary.from_config\] .*{message}"):
        Rotary.from_config(PLAIN | changes)


def test_from_config_refuses_an_unknown_layer_type():
    with pytest.raises(ValueError, match=r"layer_type must be one of .* but got 'local'"):
        Rotary.from_config(GEMMA_3, layer_type="local")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"rope_theta": 1,}', "not valid JSON.*line 1"),
        (b'{"a": "\xe9"}', "not valid JSON"),
        (b"[1]", "must hold a JSON object"),
        (b'{"rope_theta": 1, "rope_theta": 2}', "rope_theta is both 1 and 2"),
    ],
)
def test_from_config_explains_a_bad_file(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Rotary.from_config(tmp_path)


def test_from_config_explains_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json does not exist"):
        Rotary.from_config(tmp_path)
    with pytest.raises(TypeError, match="a mapping or a path, but got int"):
        Rotary.from_config(3)


MODULES = {
    "nn.RoPE": nn.RoPE(64, base=5e5),
    "nn.RoPE, traditional and scaled": nn.RoPE(32, traditional=True, scale=0.25),
    "nn.RoPE with freqs": nn.RoPE(8, freqs=mx.array([1, 5, 9, 99])),
    "nn.RoPE, partly still": nn.RoPE(64, partial_rotary_factor=0.25),
    "Llama3RoPE": rope_utils.Llama3RoPE(64, traditional=True, base=5e5, scaling_config=LLAMA_3),
    "YarnRoPE": rope_utils.YarnRoPE(48, scaling_factor=32.0),
    "SuScaledRoPE": rope_utils.SuScaledRoPE(48, long_factor=PHI["long_factor"][:24]),
    "ProportionalRoPE": rope_utils.ProportionalRoPE(64, 16, factor=2.0),
    "DeepSeek-V2": deepseek_v2.DeepseekV2YarnRotaryEmbedding(64, scaling_factor=40),
    "Hunyuan": hunyuan.DynamicNTKAlphaRoPE(64, scaling_alpha=1000),
    "Hunyuan, dense": hunyuan_v1_dense.DynamicNTKAlphaRoPE(64, scaling_alpha=50),
}


@pytest.mark.parametrize("name", MODULES)
def test_from_module_agrees_with_the_module(backend, name):
    x = normal(5, 3, 64)
    expected = MODULES[name](x.swapaxes(0, 1)[None], offset=40)[0].swapaxes(0, 1)
    assert distance(Rotary.from_module(MODULES[name])(x, mx.arange(40, 45)), expected) < 1e-4


@pytest.mark.parametrize(
    "module",
    [
        rope_utils.DynamicNTKScalingRoPE(64, 2048, False, 1e4, 2.0),
        internlm3.DynamicNTKScalingRoPE(64),
    ],
)
def test_from_module_refuses_dynamic_ntk(module):
    with pytest.raises(ValueError, match=r"sequence's length.*mlx_fused\.rope"):
        Rotary.from_module(module)


def test_from_module_trusts_a_subclass_only_if_it_computes_the_same():
    class Renamed(nn.RoPE):
        pass

    class RoPE(nn.RoPE):
        def __call__(self, x, offset=0):
            return -super().__call__(x, offset)

    assert_same_rotation(Rotary.from_module(Renamed(64)), Rotary(64, base=1e4))
    for module in (RoPE(64), nn.Linear(2, 2), None):
        with pytest.raises(TypeError, match="module must be one of RoPE, "):
            Rotary.from_module(module)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"dims": 7}, ValueError, "dims must be even, but got 7"),
        ({"dims": -2}, ValueError, "dims must be from 0"),
        ({"dims": 8.0}, TypeError, "dims must be an int, but got float"),
        *(({"base": b}, ValueError, "base must be positive") for b in (0, -1, math.nan, math.inf)),
        ({"base": None}, ValueError, "Exactly one of base and freqs .* neither"),
        ({"freqs": [1] * 4}, ValueError, "but got both"),
        (
            {"base": None, "freqs": [1] * 3},
            ValueError,
            "freqs must have dims / 2 = 4 elements, but got 3",
        ),
        ({"base": None, "freqs": mx.ones((4, 1))}, ValueError, r"freqs must have shape \(4,\)"),
        (
            {"base": None, "freqs": [1, 2, 0, 4]},
            ValueError,
            "not be zero or NaN, but got 0.0 for pair 2",
        ),
        ({"base": None, "freqs": [1, math.nan, 3, 4]}, ValueError, "nan for pair 1"),
        ({"base": None, "freqs": "1234"}, TypeError, "freqs must be a sequence"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"mscale": math.inf}, ValueError, "mscale must be finite"),
        ({"start": -1}, ValueError, "start must be from 0"),
        ({"traditional": None}, TypeError, "traditional must be a bool"),
        ({"axes": [0, 1]}, ValueError, "axes must have dims / 2 = 4 elements"),
        ({"axes": [0, 1, -1, 0]}, ValueError, "each of axes must be from 0 to 255"),
    ],
)
def test_constructor_explains(changes, kind, message):
    with pytest.raises(kind, match=rf"^\[Rotary\] .*{message}"):
        Rotary(**{"dims": 8, "base": 1e4} | changes)


@pytest.mark.parametrize(
    ("sin", "kind", "message"),
    [
        (np.ones((4, 2), np.float32), TypeError, "sin must be an mx.array"),
        (mx.ones((4, 2), mx.float16), ValueError, "sin must be float32"),
        (mx.ones(4), ValueError, r"sin must have shape \[max_position"),
        (mx.ones((5, 2)), ValueError, "sin must have the shape of cos"),
    ],
)
def test_from_tables_explains(sin, kind, message):
    with pytest.raises(kind, match=message):
        Rotary.from_tables(mx.ones((4, 2)), sin)


def test_rotary_is_immutable_and_ignores_later_changes_to_its_arguments():
    freqs = [1.0, 2.0]
    rotary = Rotary(4, freqs=freqs, start=2)
    freqs[0] = 9.0
    with pytest.raises(AttributeError, match="immutable"):
        rotary.dims = 2
    assert repr(rotary) == "Rotary(4, freqs=[...], start=2)"
    assert_same_rotation(copy.copy(rotary), Rotary(4, freqs=np.array([1, 2]), start=2))


@pytest.mark.parametrize(
    "rotary",
    [Rotary(64, base=7, mscale=2, traditional=True), Rotary.from_tables(*normal(2, 90_001, 2))],
    ids=repr,
)
def test_rotary_survives_pickle_and_deepcopy(rotary):
    assert_same_rotation(pickle.loads(pickle.dumps(rotary)), rotary)
    assert copy.deepcopy(rotary) is rotary
