"""Rotary.from_config: files, transformers' rotations, and keys that hold for the whole model."""

import copy
import json
import math

import numpy as np
import pytest
from mlx_lm.models.rope_utils import YarnRoPE
from transformers import AutoConfig

from mlx_fused import Rotary
from references.compare import RECORDED, assert_rotates_as, assert_same_rotation
from references.record import CONFIGS, CONTEXTS, GEMMA_3, LLAMA_3, PHI, model, yarn


def options_for(name):
    return {
        "layer_type": CONFIGS[name][1],
        "context_length": CONTEXTS.get(name),
    }


@pytest.mark.parametrize("name", CONFIGS)
def test_from_config_agrees_with_transformers(name):
    assert_rotates_as(Rotary.from_config(CONFIGS[name][0], **options_for(name)), **RECORDED[name])


@pytest.mark.parametrize("name", CONFIGS)
def test_from_config_reads_the_file_that_transformers_saves(name, tmp_path):
    AutoConfig.for_model(**copy.deepcopy(CONFIGS[name][0])).save_pretrained(tmp_path)
    assert_rotates_as(Rotary.from_config(tmp_path, **options_for(name)), **RECORDED[name])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_from_config_reads_a_file_or_a_folder_in_any_encoding(tmp_path, encoding):
    config = CONFIGS["Llama 3.1"][0] | {"name": "Zo\u00eb"}
    text = json.dumps(config, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_text(text, encoding=encoding)
    for source in (tmp_path, str(tmp_path), tmp_path / "config.json"):
        assert_rotates_as(Rotary.from_config(source), **RECORDED["Llama 3.1"])


PLAIN = model("unheard_of", 512, 4, rope_theta=1e4)
WITHOUT_MLA = PLAIN | {"model_type": "deepseek_v2"}
YARN = yarn(4.0, 4096, rope_type="yarn")
HALVES, ADJACENT = Rotary(128, base=1e4), Rotary(128, base=1e4, traditional=True)


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (PLAIN, {"traditional": True}, Rotary(128, base=1e4, traditional=True)),
        (PLAIN | {"rope_traditional": True}, {}, Rotary(128, base=1e4, traditional=True)),
        (PLAIN | {"head_dim": None, "rope_scaling": {}}, {}, HALVES),
        (model("iquestcoder", 512, 8, rope_theta=1e4, head_dim=None), {}, Rotary(64, base=1e4)),
        (PLAIN | {"partial_rotary_factor": 0}, {}, Rotary(0)),
        (PLAIN, {"layer_type": "sliding_attention"}, Rotary(128, base=1e4)),
        (PLAIN | {"rope_local_base_freq": 1e4}, {}, HALVES),
        (PLAIN | {"model_type": "llama4_text"}, {"layer_type": "full_attention"}, Rotary(0)),
        (
            {"model_type": "gptj", "n_embd": 4096, "n_head": 16, "rotary_dim": 64},
            {"traditional": True},
            Rotary(64, base=1e4, traditional=True),
        ),
        (PLAIN | {"model_type": "gptj", "rotary_dim": None}, {"traditional": True}, ADJACENT),
        (PLAIN | {"rope_position_scale": 0.25}, {}, Rotary(128, base=1e4, scale=0.25)),
        (PLAIN | {"rope_parameters": {"rope_dim": 32}}, {}, Rotary(32, base=1e4)),
        (PLAIN | {"rotary_emb_fraction": 0.5}, {}, Rotary(64, base=1e4)),
        (WITHOUT_MLA | {"use_mla": False, "qk_rope_head_dim": 64}, {}, HALVES),
        (WITHOUT_MLA | {"qk_rope_head_dim": 0, "qk_nope_head_dim": 0}, {}, HALVES),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, {}, HALVES),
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
        ({"yarn": {"factor": 16}}, "sets yarn, whose effect"),
        ({"Rope-Theta": 5e5}, "sets Rope-Theta, whose effect"),
        ({"use_nope": True}, "sets use_nope, whose effect"),
        ({"pos_emb": "alibi"}, "sets pos_emb, whose effect"),
        ({"rotary_scaling_factor": 2}, "sets rotary_scaling_factor, whose effect"),
        ({"compress_rope_theta": 1e5}, "sets compress_rope_theta, whose effect"),
        ({"attn_config": {"rope_impl": "dail"}}, "sets rope_impl, whose effect"),
        ({"attn_config": {"rope_theta": 5e5}}, "rope_theta is 500000.0 in attn_config"),
        ({"rope_scaling": LLAMA_3 | {"tilt": 0}}, "sets tilt in its RoPE section"),
        ({"rope_scaling": {"use_fope": True}}, "sets use_fope in its RoPE section"),
        ({"rope_parameters": {"full_attention": {"tilt": 2}}}, "sets tilt in its RoPE section"),
        ({"rope_scaling": {"alpha": 50}}, "no rope_type .alpha"),
        (
            {"rope_scaling": YARN | {"attention_factor": 1.5, "attn_factor": 0.5}},
            "attention_factor is 1.5, but attn_factor",
        ),
        ({"rope_scaling": YARN, "rope_position_scale": 2}, "both a rope_position_scale and yarn"),
        ({"rotary": {"base": 5e5}}, "rotary must be true or false"),
        ({"rope_interleave": "yes"}, "rope_interleave must be true or false"),
        ({"rope_interleave": True, "is_neox_style": True}, "adjacent, but is_neox_style says"),
        ({"position_embedding_type": "fire"}, "position_embedding_type must be one of .*'fire'"),
        ({"position_embedding_type": "absolute"}, "'absolute', but it has RoPE settings"),
        (
            {"model_type": "granitemoehybrid", "position_embedding_type": None},
            "null position_embedding_type",
        ),
        ({"rope_style": "spiral"}, "rope_style must be .* but got 'spiral'"),
        ({"model_type": "cwm"}, "must give rope_parameters"),
        ({"model_type": "mistral_large4_text"}, "mistral_large4 learns its frequencies"),
        ({"attn_use_rope": False, "lightning_use_rope": True}, "sets lightning_use_rope, whose"),
        ({"model_type": "jamba", "lightning_use_rope": True}, "sets lightning_use_rope, whose"),
        ({"use_qk_rope": False}, "sets use_qk_rope, whose effect"),
        ({"use_neox_rotary_style": False}, "sets use_neox_rotary_style, whose effect"),
        ({"rotary_share": 0}, "sets rotary_share, whose effect"),
        ({"use_rope": True, "attn_use_rope": False}, "use_rope turns RoPE on, but attn_use_rope"),
        ({"rotary_dim": 64, "partial_rotary_factor": 0.25}, "rotary_dim is 64, but partial_rot"),
        ({"rotary_pct": 0.25, "rope_parameters": {"rope_dim": 64}}, "rope_dim is 64, but rotary_p"),
        (
            {"rope_theta": None, "rotary_emb_base": 5e5, "rope_parameters": {"rope_theta": 1e4}},
            "rope_theta is 10000.0 in its RoPE section, but rotary_emb_base is 500000.0",
        ),
        (
            {"rotary_pct": 0.25, "rope_parameters": {"partial_rotary_factor": 0.5}},
            "partial_rotary_factor is 0.5 in its RoPE section, but rotary_pct is 0.25",
        ),
        (
            {"rope_interleave": False, "rope_parameters": {"rope_interleave": True}},
            "rope_interleave says that pairs are adjacent, but rope_interleave says",
        ),
        ({"position_embedding_type": "alibi"}, "sets alibi"),
        ({"alibi": True}, "no RoPE"),
        ({"attn_config": {"alibi": True}}, "no RoPE"),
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


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rope_interleave": True}, ADJACENT),
        ({"rope_interleaved": True}, ADJACENT),
        ({"rope_parameters": {"rope_interleave": True}}, ADJACENT),
        ({"is_neox_style": False}, ADJACENT),
        ({"rope_style": "interleave"}, ADJACENT),
        ({"position_embedding_type": "rope_gptj"}, ADJACENT),
        ({"rope_interleave": True, "rope_traditional": False}, HALVES),
        ({"rope_interleave": False}, HALVES),
        ({"is_neox_style": True}, HALVES),
        ({"model_type": "cohere", "rope_interleave": True}, ADJACENT),
        ({"model_type": "cohere", "rope_interleave": False}, HALVES),
        ({"indexer_rope_interleave": True}, HALVES),
        ({"model_type": "glm4", "partial_rotary_factor": 1, "rope_traditional": False}, HALVES),
    ],
    ids=str,
)
def test_keys_choose_the_pairs_unless_the_caller_does(changes, expected):
    assert_same_rotation(Rotary.from_config(PLAIN | changes), expected)
    assert_same_rotation(Rotary.from_config(PLAIN | changes, traditional=True), ADJACENT)
    assert_same_rotation(Rotary.from_config(PLAIN | changes, traditional=False), HALVES)


@pytest.mark.parametrize("traditional", [None, False, True])
def test_rope_traditional_pairs_adjacent_features_whatever_else_is_said(traditional):
    config = PLAIN | {"rope_traditional": True, "rope_interleaved": False}
    assert_same_rotation(Rotary.from_config(config, traditional=traditional), ADJACENT)


@pytest.mark.parametrize("family", ["Cohere", "deepseek_v3", "ernie4_5", "glm4", "kimi_k2"])
def test_family_with_adjacent_pairs_gets_them_unless_the_caller_says_otherwise(family):
    config = PLAIN | {"model_type": family, "rope_parameters": {"rope_dim": 128}}
    assert_same_rotation(Rotary.from_config(config), ADJACENT)
    assert_same_rotation(Rotary.from_config(config, traditional=False), HALVES)
    assert_same_rotation(Rotary.from_config(config, traditional=True), ADJACENT)


def test_traditional_must_be_a_bool_or_none():
    with pytest.raises(TypeError, match="traditional must be a bool, but got int"):
        Rotary.from_config(PLAIN, traditional=1)


@pytest.mark.parametrize(
    ("off", "on"),
    [
        *(
            ({key: False}, {key: True})
            for key in ("use_rope", "rope", "rotary", "use_rotary_embedding", "use_rotary_pos_emb")
        ),
        ({"mla_use_nope": True}, {"mla_use_nope": False}),
        ({"position_embedding_type": "nope"}, {"position_embedding_type": "rope"}),
        ({"position_embeddings_type": "relative"}, {"position_embeddings_type": "rotary"}),
        ({"attn_config": {"rope": False}}, {"attn_config": {"rope": True}}),
        ({"model_type": "zamba2"}, {"model_type": "zamba2", "use_mem_rope": True}),
        ({"model_type": "olmo_hybrid", "rope_theta": None}, {"model_type": "olmo_hybrid"}),
        ({"model_type": "jamba"}, {"model_type": "llama"}),
    ],
    ids=str,
)
def test_model_without_rope_rotates_nothing(off, on):
    assert repr(Rotary.from_config(PLAIN | off)) == "Rotary(0)"
    assert_same_rotation(Rotary.from_config(PLAIN | on), HALVES)


YARN_GAIN = 1 + math.log(4) / 10


@pytest.mark.parametrize(
    ("changes", "gain"),
    [
        ({"attn_factor": 0.5}, YARN_GAIN / 2),
        ({"apply_yarn_scaling": False}, 1),
        ({"apply_scale": False, "attn_factor": 0.5}, 0.5),
        ({"attention_factor": 1.5, "attn_factor": 1, "apply_yarn_scaling": True}, 1.5),
        ({"finetuned": True, "llama_4_scaling_beta": 0.1, "low_freq_factor": 2}, YARN_GAIN),
        ({"extrapolation_factor": 1, "use_fope": False, "tilt": None, "_note": "x"}, YARN_GAIN),
    ],
    ids=str,
)
def test_yarn_keeps_its_frequencies_under_keys_that_change_the_gain_or_nothing(changes, gain):
    rates = 1 / np.array(YarnRoPE(128, scaling_factor=4.0)._freqs, np.float64)
    assert_rotates_as(Rotary.from_config(PLAIN | {"rope_scaling": YARN | changes}), rates, gain)


@pytest.mark.parametrize("weight", [0, 0.25])
def test_extrapolation_factor_blends_yarn_with_linear_scaling(weight):
    with_yarn = 1 / np.array(YarnRoPE(128, scaling_factor=4.0)._freqs, np.float64)
    linear = 1e4 ** -(np.arange(64) / 64) / 4
    rotary = Rotary.from_config(PLAIN | {"rope_scaling": YARN | {"extrapolation_factor": weight}})
    assert_rotates_as(rotary, weight * with_yarn + (1 - weight) * linear, YARN_GAIN)


@pytest.mark.parametrize(
    ("context_length", "factors", "gain"),
    [(np.int64(2048), "short_factor", 1.1), (2049, "long_factor", 1.3), (None, "long_factor", 1.3)],
)
def test_context_length_chooses_the_gain_of_longrope_with_its_factors(
    context_length, factors, gain
):
    section = yarn(2, 2048, type="longrope", short_mscale=1.1, long_mscale=1.3, **PHI)
    config = PLAIN | {"head_dim": 96, "rope_scaling": section}
    rates = 1e4 ** -(np.arange(48) / 48) / PHI[factors]
    assert_rotates_as(Rotary.from_config(config, context_length=context_length), rates, gain)


def test_phi3_takes_its_original_length_from_outside_the_section():
    config = CONFIGS["Phi-4-mini"][0]
    section = config["rope_scaling"] | {"original_max_position_embeddings": 1024}
    rotary = Rotary.from_config(config | {"rope_scaling": section}, context_length=4096)
    assert_rotates_as(rotary, **RECORDED["Phi-4-mini, short"])


@pytest.mark.parametrize("name", ["Llama 3.1", "Qwen2.5, YaRN"])
def test_context_length_leaves_other_types_alone(name):
    assert_rotates_as(Rotary.from_config(CONFIGS[name][0], context_length=1), **RECORDED[name])


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"context_length": 0}, ValueError, "context_length must be positive, but got 0"),
        ({"context_length": 4096.0}, TypeError, "context_length must be an int, but got float"),
        ({"context_length": True}, TypeError, "context_length must be an int, but got bool"),
        ({"layer": -1}, ValueError, "layer must be zero or more, but got -1"),
        ({"layer": "3"}, TypeError, "layer must be an int, but got str"),
        ({"layer_type": 3}, TypeError, "layer_type must be a str, but got int"),
    ],
)
def test_from_config_explains_a_bad_keyword(options, kind, message):
    with pytest.raises(kind, match=rf"^\[Rotary.from_config\] {message}"):
        Rotary.from_config(PLAIN, **options)


@pytest.mark.parametrize(
    "changes",
    [
        {"rotary_dim": 64, "partial_rotary_factor": 0.5},
        {"rotary_dim": 64, "rotary_pct": 0.5, "hidden_size": None},
        {"rotary_pct": 0.5, "rope_parameters": {"partial_rotary_factor": 0.5}},
        {"rotary_dim": 64, "rotary_emb_base": 1e4, "rope_parameters": {"rope_theta": 1e4}},
        {"rotary_dim": 64, "use_scaled_rope": False, "use_yarn": False, "rope_ratio": None},
        {"rotary_dim": 64, "model_type": "llama", "use_dynamic_ntk": False, "alibi": False},
        {"model_type": "llama", "partial_rotary_factor": 0.5},
    ],
    ids=str,
)
def test_keys_that_agree_or_turn_an_extra_off_are_accepted(changes):
    assert_same_rotation(Rotary.from_config(PLAIN | changes), Rotary(64, base=1e4))
