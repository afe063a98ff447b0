"""Pickles of a Rotary that the release at commit 2eed8d8 wrote still load."""

import pickle
import pickletools

import mlx.core as mx

from helpers import distance, normal, same_bits
from mlx_fused import Rotary
from toolchain import ROOT

STORED = (ROOT / "tests/references/pickles/rotaries.pickle").read_bytes()


def test_rotaries_rotate_as_they_did():
    angles = mx.arange(4)[:, None] * mx.array([1.0, 0.1])
    plain, with_axes, tabled = pickle.loads(STORED)
    x, at = normal(2, 1, 6), mx.array([1, 3])
    rows = mx.stack([at, 2 * at])
    assert same_bits(plain(x, at), Rotary(4, base=7, traditional=True, start=2, mscale=1.5)(x, at))
    assert same_bits(with_axes(x, rows), Rotary(4, freqs=[1, 9], axes=[0, 1])(x, rows))
    assert distance(tabled(x, at), Rotary.from_tables(angles.cos(), angles.sin())(x, at)) < 1e-6


def test_new_pickle_has_the_names_of_the_old():
    def names(data):
        texts = (value for _, value, _ in pickletools.genops(data) if isinstance(value, str))
        return {text for text in texts if " " not in text}

    assert names(pickle.dumps(pickle.loads(STORED), 4)) == names(STORED)
