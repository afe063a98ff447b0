"""accelerate on each architecture of mlx-lm, with the settings of a published checkpoint."""

from functools import cache

import mlx.core as mx
import pytest

import architectures
from architectures import DOCS, MARKER, NOT_TRIED, TOLERANCE, TRIED
from checkpoints import CHECKPOINTS, architecture
from helpers import distance
from versions import skip_old_mlx_lm

# The table needs every outcome, so one worker computes them all, once.
pytestmark = pytest.mark.xdist_group("architectures")


@cache
def outcome(name):
    with mx.stream(mx.cpu):
        return architectures.check_architecture(name)


@skip_old_mlx_lm("has other architectures")
def test_every_architecture_has_a_checkpoint():
    assert {architecture(name) for name in CHECKPOINTS} == set(architectures.names())


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_agree_and_a_step_launches_what_the_report_lists(name):
    if name in NOT_TRIED:
        pytest.skip(NOT_TRIED[name])
    for got in outcome(name):
        assert got.difference < architectures.TOLERANCES.get(name, TOLERANCE)
        assert got.is_borne_out()


@pytest.mark.parametrize("name", [name for name in architectures.NO_BATCH if name in TRIED])
def test_a_model_is_spared_the_batch_only_if_stock_mlx_lm_raises_on_it(name):
    with (
        pytest.raises(ValueError, match=r"broadcast_shapes|Only length-1|to unpack"),
        mx.stream(mx.cpu),
    ):
        architectures.serve(architectures.build(name))


@pytest.mark.parametrize("name", architectures.NO_PADDING)
def test_a_model_is_spared_padding_only_if_that_changes_its_stock_logits(name):
    with mx.stream(mx.cpu):
        model = architectures.build(name)
        alone = architectures.serve(model, prefill_batch_size=1)
        assert distance(architectures.serve(model), alone) > 100 * TOLERANCE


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


@skip_old_mlx_lm("is not the one that the table describes")
def test_table_in_the_docs_is_current():
    expected = architectures.table({name: outcome(name) for name in TRIED})
    written = DOCS.read_text("utf-8").partition(MARKER)[2]
    assert written == expected, "Run: python tests/architectures.py"
