"""accelerate on each architecture of mlx-lm, with the settings of a published checkpoint."""

import statistics
from functools import cache

import mlx.core as mx
import mlx.nn as nn
import pytest

import architectures
from architectures import DOCS, MARKER, NOT_TRIED, TOLERANCE, TRIED
from checkpoints import CHECKPOINTS, architecture
from helpers import distance
from mlx_fused import accelerate
from versions import OLD_MLX, skip_old_mlx_lm

# The table needs every outcome, so one worker computes them all, once.
pytestmark = pytest.mark.xdist_group("architectures")

# One of each kind runs without --long.
USUAL = ["llama", "qwen3", "qwen3_moe", "qwen3_5_moe", "gemma4_text", "gpt_oss", "glm4_moe_lite"]


def mostly_long(names):
    return [pytest.param(name, marks=() if name in USUAL else pytest.mark.long) for name in names]


@cache
def outcome(name):
    with mx.stream(mx.cpu):
        return architectures.check_architecture(name)


@skip_old_mlx_lm("has other architectures")
def test_every_architecture_has_a_checkpoint():
    assert {architecture(name) for name in CHECKPOINTS} == set(architectures.names())


@pytest.mark.parametrize("name", mostly_long(CHECKPOINTS))
def test_logits_agree_and_a_step_launches_what_the_report_lists(name):
    if name in NOT_TRIED:
        pytest.skip(NOT_TRIED[name])
    for got in outcome(name):
        assert got.difference < architectures.TOLERANCES.get(name, TOLERANCE)
        assert got.is_borne_out()


@pytest.mark.parametrize("name", [name for name in architectures.ALWAYS_AT_ODDS if name in TRIED])
def test_a_model_is_held_to_stock_only_if_stock_differs_from_a_pass_without_a_cache(name):
    with mx.stream(mx.cpu):
        model = architectures.build(name)
        expected = architectures.decode_without_a_cache(model)
        assert distance(architectures.decode(model)[0], expected) > 100 * TOLERANCE


def has_experts(name):
    return any("Switch" in type(one).__name__ for one in architectures.build(name).modules())


@pytest.mark.parametrize("name", mostly_long(n for n in TRIED if n not in architectures.AT_ODDS))
def test_experts_that_are_fused_are_so_with_quantized_weights_too(name):
    if not (count := outcome(name)[0].report.rules["experts"]):
        assert not has_experts(name) or "experts" in outcome(name)[0].report.left_to_stock
        return
    with mx.stream(mx.cpu):
        model = architectures.build(name)
        nn.quantize(model, 32, 4, class_predicate=lambda _, one: can_quantize(one))
        mx.eval(expected := architectures.decode_without_a_cache(model))
        accelerate(model)
        got, graph = architectures.decode(model)
        assert (graph["Experts"], graph["GatherQMM"]) == (count, 0)
        tolerance = architectures.TOLERANCES.get(name, TOLERANCE)
        assert distance(got, expected) < tolerance * mx.abs(expected).max().item()


def can_quantize(module):
    return hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0


def is_safe_to_quantize(module):
    """On CUDA, MLX's product of these shapes reads past its arrays in half precision."""
    return can_quantize(module) and (
        module.weight.shape[-2] % 128 > 0 or module.weight.shape[-1] not in (64, 128)
    )


# Dense, windowed, MLA with experts, hybrid with experts, and with sinks.
@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "deepseek_v3", "qwen3_5_moe", "gpt_oss"])
@pytest.mark.parametrize("paged", [False, True], ids=["plain", "paged"])
def test_4_bit_model_in_bfloat16_is_as_near_to_float32_as_stock_is(device, name, paged):
    if OLD_MLX and name in ("gemma3_text", "gpt_oss"):
        pytest.skip("with this MLX, stock's own error on it varies too much to be a measure")

    def quantized(dtype):
        model = architectures.build(
            name, hidden_size=192, moe_intermediate_size=32, intermediate_size=64
        )
        model.set_dtype(mx.bfloat16)
        nn.quantize(model, 32, 4, class_predicate=lambda _, one: is_safe_to_quantize(one))
        model.set_dtype(dtype)
        return model

    def error(model):
        """The median row's, since rounding can send a token to other experts."""
        rows = mx.abs(architectures.serve(model) - right).max(-1)
        return statistics.median(rows.tolist())

    right, model = (
        architectures.serve_without_a_cache(quantized(mx.float32)),
        quantized(mx.bfloat16),
    )
    # On CUDA, stock gives every head of an MLA batch the first head's quantized weights.
    with mx.stream(mx.cpu if name == "deepseek_v3" else mx.default_device()):
        allowed = 2 * error(model)
    assert accelerate(model, paged=paged).fused
    assert error(model) < allowed < 0.1 * mx.abs(right).max().item()


@pytest.mark.parametrize("name", ["llama", "granite", "granitemoe", "granitemoehybrid/antares"])
def test_a_step_rotated_one_position_late_would_exceed_the_tolerance(name, monkeypatch):
    rope = mx.fast.rope

    def late(x, *args, offset, **kwargs):
        return rope(x, *args, offset=offset + (x.shape[-2] == 1), **kwargs)

    with mx.stream(mx.cpu):
        model = architectures.build(name)
        expected, _ = architectures.decode(model)
        monkeypatch.setattr(mx.fast, "rope", late)
        got, _ = architectures.decode(model)
        assert distance(got, expected) > 10 * TOLERANCE * mx.abs(expected).max().item()


@pytest.mark.long
@skip_old_mlx_lm("is not the one that the table describes")
def test_table_in_the_docs_is_current():
    expected = architectures.table({name: outcome(name) for name in TRIED})
    written = DOCS.read_text("utf-8").partition(MARKER)[2]
    assert written == expected, "Run: python tests/architectures.py"
