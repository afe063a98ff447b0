"""Rotary.from_config on models whose layers differ."""

import mlx.core as mx
import pytest
from mlx_lm.models.rope_utils import YarnRoPE
from transformers import AutoConfig

from helpers import distance, normal
from mlx_fused import Rotary
from references.compare import assert_same_rotation
from references.record import model, yarn

FULL, SLIDING = "full_attention", "sliding_attention"
ROPE, NONE = Rotary(128, base=1e4), Rotary(0)
LINEAR = {"rope_type": "linear", "factor": 2.0}
SCALED = Rotary(128, base=1e4, scale=0.5)


def config_of(model_type="unheard_of", **rest):
    return model(model_type, 512, 4, rope_theta=1e4, num_hidden_layers=3) | rest


def windowed(model_type="unheard_of", **rest):
    return config_of(model_type, layer_types=[SLIDING, FULL, SLIDING], sliding_window=64) | rest


# A config, the rotations of its sliding and its full layers.
BY_TYPE = {
    "listed bases": (windowed(layer_rope_theta=[7, 1e4, 7]), Rotary(128, base=7), ROPE),
    "scaled types": (windowed(rope_scaling=LINEAR, yarn_only_types=[SLIDING]), SCALED, ROPE),
    "own head size": (windowed(swa_head_dim=64), Rotary(64, base=1e4), ROPE),
    "base beside a section": (
        windowed(rope_local_base_freq=7, rope_parameters={SLIDING: {}, FULL: LINEAR}),
        Rotary(128, base=7),
        SCALED,
    ),
    "ModernBERT scales both": (
        config_of("modernbert", local_rope_theta=7, rope_scaling=LINEAR),
        Rotary(128, base=7, scale=0.5),
        SCALED,
    ),
}


@pytest.mark.parametrize("name", BY_TYPE)
def test_layer_type_is_needed_and_enough_when_the_types_differ(name):
    config, sliding, full = BY_TYPE[name]
    assert_same_rotation(Rotary.from_config(config, layer_type=SLIDING), sliding)
    assert_same_rotation(Rotary.from_config(config, layer_type=FULL), full)
    with pytest.raises(ValueError, match=r"rotate differently.*layer_type must be one of"):
        Rotary.from_config(config)


# What leaves one type without RoPE, a config with it, and that type.
UNROTATED_TYPE = [
    *((name, windowed(name), FULL) for name in ("afmoe", "flint", "kolibri1_1", "lara_mini")),
    ("exaone4", windowed("exaone4_5_text"), FULL),
    ("cohere2", config_of("cohere2", rope_interleave=False), FULL),
    ("null RoPE section", windowed(rope_parameters={SLIDING: {}, FULL: None}), FULL),
    ("layer_rope_theta", windowed(layer_rope_theta=[1e4, 0, 1e4]), FULL),
    ("no_rope_layers", windowed("llama4", no_rope_layers=[0, 1, 0], rope_style="half"), SLIDING),
    ("size of 0", windowed(swa_qk_rope_head_dim=0), SLIDING),
]


@pytest.mark.parametrize(("config", "unrotated"), [row[1:] for row in UNROTATED_TYPE])
def test_layer_type_tells_the_layers_without_rope_from_the_others(config, unrotated):
    for kind in (FULL, SLIDING):
        expected = NONE if kind == unrotated else ROPE
        assert_same_rotation(Rotary.from_config(config, layer_type=kind), expected)


@pytest.mark.parametrize(
    ("cause", "config"),
    [
        *(row[:2] for row in UNROTATED_TYPE),
        ("smollm3", config_of("smollm3", num_hidden_layers=None)),
        ("no_rope_layer_interval", config_of(no_rope_layer_interval=3)),
        ("per_layer_config", config_of(per_layer_config={"1": {"use_rope": False}})),
    ],
)
def test_model_with_some_layers_without_rope_has_no_one_rotation(cause, config):
    with pytest.raises(ValueError, match=f"{cause} .*without RoPE.* pass layer or layer_type"):
        Rotary.from_config(config)


@pytest.mark.parametrize("family", ["afmoe", "cohere2", "exaone4", "exaone_moe", "muse_glimmer"])
@pytest.mark.parametrize("kind", [FULL, "global_attention", "global", "chunked_attention"])
def test_family_that_rotates_its_sliding_layers_rotates_no_other_type(family, kind):
    config = windowed(family, layer_types=[SLIDING, kind, SLIDING], rope_interleave=False)
    assert_same_rotation(Rotary.from_config(config, layer=0), ROPE)
    for options in ({"layer": 1}, {"layer_type": kind}):
        assert_same_rotation(Rotary.from_config(config, **options), NONE)
    with pytest.raises(ValueError, match="pass layer or layer_type"):
        Rotary.from_config(config)


# A key that sets full-attention layers apart, a config with it, and the rotation of each layer.
BY_INDEX = [
    ("no_rope_layers", config_of(no_rope_layers=[1, 0, 1]), [ROPE, NONE, ROPE]),
    ("use_rope_layers", config_of(use_rope_layers=[False, True, True]), [NONE, ROPE, ROPE]),
    ("no_rope_layer_interval", config_of(no_rope_layer_interval=3), [ROPE, ROPE, NONE]),
    (
        "layer_rope_theta",
        config_of("granite_swa", layer_rope_theta=[1e4, 7, 0]),
        [ROPE, Rotary(128, base=7), NONE],
    ),
    ("rope_theta", config_of(rope_theta=[7, 1e4, 1e4]), [Rotary(128, base=7), ROPE, ROPE]),
    (
        "partial_rotary_factors",
        config_of(partial_rotary_factors=[1, 0.5, 1]),
        [ROPE, Rotary(64, base=1e4), ROPE],
    ),
    (
        "rope_scaling_layers",
        config_of("molmo2_text", rope_scaling=LINEAR, rope_scaling_layers=[1]),
        [ROPE, SCALED, ROPE],
    ),
    (
        "per_layer_config",
        config_of(per_layer_config={"01": {"rope_theta": 7}, "02": {"use_rope": False}}),
        [ROPE, Rotary(128, base=7), NONE],
    ),
    (
        "prefix_dense_sliding_window_pattern",
        config_of("cohere2_moe", first_k_dense_replace=2, rope_interleave=False),
        [ROPE, ROPE, NONE],
    ),
]


@pytest.mark.parametrize(("key", "config", "expected"), BY_INDEX, ids=[row[0] for row in BY_INDEX])
def test_layer_is_needed_when_layers_of_one_type_differ(key, config, expected):
    for index, rotary in enumerate(expected):
        assert_same_rotation(Rotary.from_config(config, layer=index, layer_type=FULL), rotary)
    with pytest.raises(ValueError, match=f"differently under {key}, so layer must give"):
        Rotary.from_config(config, layer_type=FULL)


@pytest.mark.parametrize(
    "config",
    [
        windowed(),
        config_of("smollm3", no_rope_layers=[1, 1, 1], no_rope_layer_interval=2),
        config_of("kolibri1", sliding_window=None, layer_types=[FULL] * 3),
        config_of("exaone4", sliding_window=None),
        config_of(rope_scaling_layers=[1]),
        config_of(layer_types=[FULL] * 3, rope_parameters={FULL: {}, SLIDING: LINEAR}),
    ],
)
def test_layers_that_all_rotate_alike_need_no_keyword(config):
    assert_same_rotation(Rotary.from_config(config), ROPE)
    assert_same_rotation(Rotary.from_config(config, layer_type=FULL), ROPE)


@pytest.mark.parametrize("kind", ["linear_attention", "mamba", "conv"])
def test_layer_without_softmax_attention_has_no_rope_and_need_not_be_ruled_out(kind):
    config = config_of(layer_types=[kind, FULL, kind])
    assert_same_rotation(Rotary.from_config(config, layer_type=kind), NONE)
    assert_same_rotation(Rotary.from_config(config), ROPE)


@pytest.mark.parametrize("saved", [False, True], ids=["as published", "as transformers saves it"])
def test_deepseek_v4_rotates_the_end_of_the_head_with_yarn_only_where_it_compresses(saved):
    config = config_of("deepseek_v4", head_dim=128, qk_rope_head_dim=32, compress_rope_theta=9e4)
    config |= {"compress_ratios": [0, 4, 128], "rope_scaling": yarn(8.0, 4096, type="yarn")}
    if saved:
        config = AutoConfig.for_model(**config).to_dict()
    stretched = {"freqs": YarnRoPE(32, base=9e4, scaling_factor=8.0)._freqs}
    x, positions = normal(3, 1, 128), mx.array([1, 40, 900])
    kinds = (SLIDING, "compressed_sparse_attention", "heavily_compressed_attention")
    for index, kind in enumerate(kinds):
        expected = Rotary(32, start=96, traditional=True, **stretched if index else {"base": 1e4})
        for options in ({"layer": index}, {"layer_type": kind}):
            got = Rotary.from_config(config, **options)
            assert distance(got(x, positions), expected(x, positions)) < 1e-3


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (config_of(), {"layer": 3}, "layer must be below the model's 3 layers, but got 3"),
        (windowed(), {"layer": 0, "layer_type": FULL}, "must be that of layer 0, sliding"),
        (windowed(no_rope_layers=[1]), {}, "no_rope_layers must have an entry for layer 1"),
        (config_of(no_rope_layers="1101"), {}, "no_rope_layers must be a list"),
        (config_of(no_rope_layers=[3, 7]), {}, "no_rope_layers must be true or false, but got 3"),
        (config_of(per_layer_config={FULL: {}}), {}, "per_layer_config must map the indices"),
        (config_of(per_layer_config={"1": {"rope_ratio": 2}}), {}, "sets rope_ratio"),
        (windowed(rope_parameters={FULL: {}}), {}, "but none for sliding_attention"),
        (config_of(layer_rope_theta=[1e4, 7, 0]), {}, "differently under layer_rope_theta"),
        (config_of(cross_attention_layers=[1]), {"layer": 1}, "sets cross_attention_layers"),
        (config_of("afmoe"), {"layer": 1}, "layer_type must be one of"),
        (config_of("gemma3", rope_theta=1e6), {"layer": 1}, "layer_type must be one of"),
    ],
)
def test_from_config_explains_what_is_wrong_with_the_layers(config, options, message):
    with pytest.raises(ValueError, match=rf"^\[Rotary.from_config\] .*{message}"):
        Rotary.from_config(config, **options)


@pytest.mark.parametrize(
    "config",
    [
        *map(config_of, ("cohere2", "afmoe", "llama4", "bailing_hybrid", "mllama")),
        config_of("exaone4", sliding_window=64),
        config_of(global_head_dim=64),
    ],
    ids=lambda config: config["model_type"],
)
def test_unlisted_layer_type_is_refused_where_the_type_matters(config):
    with pytest.raises(ValueError, match=r"must be one of full_attention, .* but got 'global'"):
        Rotary.from_config(config, layer_type="global")


def test_any_layer_type_will_do_where_all_rotate_alike():
    assert_same_rotation(Rotary.from_config(config_of("llama"), layer_type="global"), ROPE)


def test_layers_of_llama_vision_that_attend_to_the_image_have_no_rope():
    config = {"text_config": config_of("mllama_text_model", cross_attention_layers=[1])}
    for index, expected in enumerate([ROPE, NONE, ROPE]):
        assert_same_rotation(Rotary.from_config(config, layer=index), expected)
    assert_same_rotation(Rotary.from_config(config, layer_type=FULL), ROPE)
    assert_same_rotation(Rotary.from_config(config, layer_type="cross_attention"), NONE)
    with pytest.raises(ValueError, match="cross_attention_layers leaves some layers without RoPE"):
        Rotary.from_config(config)
