"""Rotary's constructor, from_module and from_tables. from_config has files of its own."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import deepseek_v2, hunyuan, hunyuan_v1_dense, internlm3, rope_utils

from helpers import distance, normal
from mlx_fused import Rotary
from references.compare import assert_same_rotation
from references.record import LLAMA_3, PHI
from versions import OLD_MLX_LM

MODULES = {
    "nn.RoPE": nn.RoPE(64, base=5e5),
    "nn.RoPE, traditional and scaled": nn.RoPE(32, traditional=True, scale=0.25),
    "Llama3RoPE": rope_utils.Llama3RoPE(64, traditional=True, base=5e5, scaling_config=LLAMA_3),
    "YarnRoPE": rope_utils.YarnRoPE(48, scaling_factor=32.0),
    "SuScaledRoPE": rope_utils.SuScaledRoPE(48, long_factor=PHI["long_factor"][:24]),
    "ProportionalRoPE": rope_utils.ProportionalRoPE(64, 16, factor=2.0),
    "DeepSeek-V2": deepseek_v2.DeepseekV2YarnRotaryEmbedding(64, scaling_factor=40),
    "Hunyuan": hunyuan.DynamicNTKAlphaRoPE(64, scaling_alpha=1000),
    "Hunyuan, dense": hunyuan_v1_dense.DynamicNTKAlphaRoPE(64, scaling_alpha=50),
}
if hasattr(nn.RoPE(2), "_freqs"):  # Older releases of MLX have neither option.
    MODULES["nn.RoPE with freqs"] = nn.RoPE(8, freqs=mx.array([1, 5, 9, 99]))
    MODULES["nn.RoPE, partly still"] = nn.RoPE(64, partial_rotary_factor=0.25)


@pytest.mark.parametrize("name", MODULES)
def test_from_module_agrees_with_the_module(backend, name):
    x = normal(5, 3, 64)
    expected = MODULES[name](x.swapaxes(0, 1)[None], offset=40)[0].swapaxes(0, 1)
    assert distance(Rotary.from_module(MODULES[name])(x, mx.arange(40, 45)), expected) < 1e-4


@pytest.mark.parametrize(
    "module",
    [
        internlm3.DynamicNTKScalingRoPE(64),
        *([] if OLD_MLX_LM else [rope_utils.DynamicNTKScalingRoPE(64, 2048, False, 1e4, 2.0)]),
    ],
)
def test_from_module_refuses_dynamic_ntk(module):
    with pytest.raises(ValueError, match=r"sequence's length.*mlx_fused\.rope"):
        Rotary.from_module(module)


class Spinner(nn.Module):
    """It shares no name with a RoPE class."""

    def __init__(self, **options):
        super().__init__()
        self.options = {"traditional": False, "base": 500.0, "scale": 1.0} | options

    def __call__(self, heads, offset=0):
        return mx.fast.rope(heads, 32, offset=offset, **self.options)


class WrittenOut(nn.Module):
    def __init__(self, adjacent, gain):
        super().__init__()
        self.rates, self.adjacent, self.gain = 500.0 ** (-mx.arange(24) / 24), adjacent, gain

    def __call__(self, x, offset=0):
        angles = (offset + mx.arange(x.shape[2]))[:, None] * self.rates
        cos, sin = self.gain * mx.cos(angles), self.gain * mx.sin(angles)
        a, b = (x[..., ::2], x[..., 1::2]) if self.adjacent else mx.split(x, 2, -1)
        return mx.stack(
            [a * cos - b * sin, a * sin + b * cos], -1 if self.adjacent else -2
        ).flatten(-2)


@pytest.mark.parametrize("options", [{}, {"traditional": True}, {"scale": -0.5}], ids=str)
def test_from_module_learns_the_arguments_that_any_class_gives_to_stock_rope(options):
    assert_same_rotation(Rotary.from_module(Spinner(**options)), Rotary(32, base=500, **options))


@pytest.mark.parametrize("adjacent", [False, True])
def test_from_module_measures_a_rotation_that_is_written_out(adjacent):
    x, positions = normal(3, 2, 48), mx.array([0, 7, 1000])
    expected = Rotary(48, base=500, traditional=adjacent, mscale=1.5)(x, positions)
    assert distance(Rotary.from_module(WrittenOut(adjacent, 1.5))(x, positions), expected) < 2e-3


def test_from_module_refuses_a_module_whose_size_it_cannot_know():
    class Whole(nn.Module):
        def __call__(self, x, offset=0):
            return nn.RoPE(x.shape[-1])(x, offset)

    with pytest.raises(TypeError, match="rotates a head of any size whole"):
        Rotary.from_module(Whole())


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


def tabled():
    return Rotary.from_tables(*normal(2, 90_001, 2), traditional=True)


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@pytest.mark.parametrize(
    "duplicate",
    [lambda rotary: pickle.loads(pickle.dumps(rotary)), copy.copy],
    ids=["pickle", "copy"],
)
@pytest.mark.parametrize(
    "make",
    [tabled, lambda: Rotary(4, freqs=mx.arange(1, 3) * 2.0)],
    ids=["tables", "lazy freqs"],
)
def test_rotary_is_duplicated_by_a_thread_that_did_not_make_it(make, duplicate):
    assert_same_rotation(in_another_thread(duplicate, make()), make())
    assert_same_rotation(duplicate(in_another_thread(make)), make())


def test_tabled_rotary_is_first_used_by_a_thread_that_did_not_make_it():
    def rotate(rotary):
        return rotary(normal(2, 1, 4), mx.array([5, 900])).tolist()

    assert in_another_thread(rotate, tabled()) == rotate(tabled())


def test_pickle_of_a_tabled_rotary_is_a_call_of_from_tables():
    cos, sin = normal(2, 5, 3)
    remake, arguments = Rotary.from_tables(cos, sin).__reduce__()
    assert (remake.func, remake.keywords) == (Rotary.from_tables, {"traditional": False})
    assert [table.tolist() for table in remake.args + arguments] == [cos.tolist(), sin.tolist()]
