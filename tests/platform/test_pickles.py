"""Pickles that the release at commit 2eed8d8 wrote still load, and are still written the same."""

import pickle
import pickletools

import mlx.core as mx
import pytest

from helpers import distance, normal, primitives, same_bits
from mlx_fused import Rotary, restore
from toolchain import ROOT


def stored(name):
    return (ROOT / f"tests/references/pickles/{name}.pickle").read_bytes()


def test_rotaries_rotate_as_they_did():
    angles = mx.arange(4)[:, None] * mx.array([1.0, 0.1])
    plain, with_axes, tabled = pickle.loads(stored("rotaries"))
    x, at = normal(2, 1, 6), mx.array([1, 3])
    rows = mx.stack([at, 2 * at])
    assert same_bits(plain(x, at), Rotary(4, base=7, traditional=True, start=2, mscale=1.5)(x, at))
    assert same_bits(with_axes(x, rows), Rotary(4, freqs=[1, 9], axes=[0, 1])(x, rows))
    assert distance(tabled(x, at), Rotary.from_tables(angles.cos(), angles.sin())(x, at)) < 1e-6


def test_accelerated_model_goes_on_fused_with_its_cache():
    (model, report, cache), (stock, _, stock_cache) = (pickle.loads(stored("model")) for _ in "ab")
    restore(stock)
    logits = model(mx.array([[4]]), cache=cache)
    assert report.fused == ["model.layers.0.self_attn"]
    assert primitives(logits).count("RopeCache") == 1
    assert distance(logits, stock(mx.array([[4]]), cache=stock_cache)) < 1e-5


@pytest.mark.parametrize("name", ["rotaries", "model"])
def test_new_pickle_has_the_names_of_the_old(name):
    def names(data):
        texts = (value for _, value, _ in pickletools.genops(data) if isinstance(value, str))
        return {text for text in texts if " " not in text}

    loaded = pickle.loads(stored(name))
    if name == "model":
        mx.eval(loaded[0](mx.array([[4]]), cache=loaded[2]))
    assert names(pickle.dumps(loaded, 4)) == names(stored(name))
