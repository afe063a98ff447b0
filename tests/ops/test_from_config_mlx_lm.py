"""Holds Rotary.from_config to what each layer of each mlx-lm architecture does with the config."""

import mlx.core as mx
import pytest

from architectures import TRIED, config, names
from checkpoints import CHECKPOINTS, architecture
from helpers import distance, normal
from mlx_fused import Rotary
from references.mlx_lm_layers import layers_of, lazy_model
from versions import skip_old_mlx_lm

pytestmark = skip_old_mlx_lm("reads some of these configs in other ways, or not at all")

# mlx-lm's angles are float32, and are off by up to 1e-3 at the last of these.
OFFSETS, TOLERANCE = (1, 200, 3000), 5e-3

# What from_config refuses in these checkpoints, and a change after which it reads the rest.
REFUSED = {
    "internlm2": ("Dynamic NTK", {"rope_scaling": None}),
    "internlm3": ("Dynamic NTK", {"rope_scaling": None}),
    "qwen": ("Dynamic NTK", {"use_dynamic_ntk": False}),
    "minicpm3": ("must give rope_theta", {"rope_theta": 1e4}),
    "telechat3": ("telechat3-yarn", {"rope_scaling": None}),
}

# mlx-lm ignores these settings, and from_config follows transformers. With this value, they agree.
IGNORED_BY_MLX_LM = {
    "glm": {"partial_rotary_factor": 1.0},
    "gpt_oss": {"rope_scaling": config("gpt_oss")["rope_scaling"] | {"truncate": True}},
    "solar_open": {"rope_scaling": None},
}

CHANGES = {
    **{name: changes for name, (_, changes) in REFUSED.items()},
    **IGNORED_BY_MLX_LM,
    # This module has no chunks, which transformers assumes unless the config says so.
    "llama4_text": {"attention_chunk_size": None},
}
RECURRENT = ("linear_attention", "mamba", "conv", "conv_mixer")


def meaning(rotary):
    remake, _ = rotary.__reduce__()
    return remake.args, remake.keywords


def text_of(settings):
    return settings.get("text_config", settings)


def error(rotary, rotate, size):
    x = normal(2, 1, size)
    errors = []
    for offset in OFFSETS:
        positions = mx.arange(offset, offset + 2)
        if "axes" in repr(rotary):
            positions = mx.stack([positions] * 3)
        expected = rotate(x.swapaxes(0, 1)[None], offset=offset)[0].swapaxes(0, 1)
        errors.append(distance(rotary(x, positions), expected))
    return max(errors)


def on_the_whole_head(rope, size, settings):
    """DeepSeek-V4.1 gives its RoPE module only the end of each head."""
    from mlx_lm.models import deepseek_v41

    def rotate(x, offset):
        x = deepseek_v41._apply_rope(x.swapaxes(1, 2), rope, rope_dim=size, offset=offset)
        return x.swapaxes(1, 2)

    return rotate, text_of(settings)["head_dim"]


def observed(name, changes):
    """The index, the type and the rotations of each layer."""
    # mlx-lm changes the config that it is given, so it gets its own.
    layers = layers_of(lazy_model(architecture(name), config(name, **changes)))
    settings = config(name, **changes)
    listed = text_of(settings).get("layer_types")
    for index, layer in enumerate(layers):
        # Nemotron-NAS drops the attention of some layers, and has no layer type for them.
        if name == "nemotron-nas" and layer.block.self_attn is None:
            continue
        rotations = layer.rotations[:2]  # Those of the queries and the keys.
        if name == "deepseek_v41":
            rotations = [on_the_whole_head(*rotation, settings) for rotation in rotations]
        yield index, listed[index] if listed else layer.kind, rotations


def agrees(rotary, rotations):
    if not rotations:
        return repr(rotary) == "Rotary(0)"
    return all(error(rotary, *rotation) < TOLERANCE for rotation in rotations)


def test_every_architecture_has_a_config():
    assert set(names()) <= set(map(architecture, CHECKPOINTS))


@pytest.mark.parametrize("name", TRIED)
def test_each_layer_rotates_as_in_mlx_lm(name):
    changes = CHANGES.get(name, {})
    settings, groups = config(name, **changes), {}
    for index, kind, rotations in observed(name, changes):
        rotary = Rotary.from_config(settings, layer=index, layer_type=kind)
        assert agrees(rotary, rotations), f"Layer {index} does not rotate as {rotary}"
        # With no layer_type, a layer that neither attends nor rotates does not count.
        for layer_type in {kind, None} if rotations or kind not in RECURRENT else {kind}:
            groups.setdefault(layer_type, []).append(meaning(rotary))
    assert groups

    for layer_type, (first, *others) in groups.items():
        if all(other == first for other in others):
            assert meaning(Rotary.from_config(settings, layer_type=layer_type)) == first
        else:
            with pytest.raises(ValueError, match=r"rotate differently|without RoPE"):
                Rotary.from_config(settings, layer_type=layer_type)


@pytest.mark.parametrize("name", REFUSED)
def test_checkpoint_that_has_no_one_known_rotation_is_refused(name):
    with pytest.raises(ValueError, match=REFUSED[name][0]):
        Rotary.from_config(config(name))


@pytest.mark.parametrize("name", IGNORED_BY_MLX_LM)
def test_setting_that_mlx_lm_ignores_makes_the_rotations_differ(name):
    index, kind, rotations = next(observed(name, {}))
    rotary = Rotary.from_config(config(name), layer=index, layer_type=kind)
    assert not agrees(rotary, rotations)


def test_yarn_that_kimi_gives_in_rope_parameters_is_used_though_mlx_lm_ignores_it():
    yarn = text_of(config("kimi_k25"))["rope_scaling"]
    moved = {"rope_scaling": None, "rope_parameters": yarn}
    rotary = Rotary.from_config(config("kimi_k25", **moved))
    assert agrees(rotary, next(observed("kimi_k25", {}))[2])
    assert not agrees(rotary, next(observed("kimi_k25", moved))[2])


def test_muse_spark_needs_traditional_since_mlx_lm_reorders_its_weights():
    # Only Metal can run this model, so its modules stand in for a call.
    attention = [layer.self_attn for layer in lazy_model("muse_spark", config("muse_spark")).layers]
    assert {own.use_rope for own in attention} == {False, True}
    for index, own in enumerate(attention):
        rotary = Rotary.from_config(config("muse_spark"), layer=index, traditional=True)
        rotate = own.rope if own.use_rope else lambda x, offset: x
        assert error(rotary, rotate, own.head_dim) < TOLERANCE
