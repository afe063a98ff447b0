"""Holds a Rotary to another, or to what record.py recorded of transformers."""

import json

import mlx.core as mx
import numpy as np

from helpers import normal, same_bits

from .record import RECORD

RECORDED = json.loads(RECORD.read_text())


def assert_same_rotation(a, b, size=128):
    x, positions = normal(3, 2, size), mx.array([1, 700, 90_000])
    assert same_bits(a(x, positions), b(x, positions))


def assert_rotates_as(rotary, rates, gain, axes=None, adjacent=False):
    """Token i turns pair i by about one radian, so that slow pairs are measured as well as fast."""
    rates, pairs = np.array(rates), np.arange(len(rates))
    steps = np.round(1 / np.where(rates != 0, abs(rates), 1e-6)).astype(np.int64)
    positions = steps if axes is None else np.eye(3, dtype=np.int64)[axes].T * steps
    first, second = (2 * pairs, 2 * pairs + 1) if adjacent else (pairs, pairs + len(pairs))
    x = np.zeros((len(pairs), 1, 2 * len(pairs)), np.float32)
    x[pairs, 0, first] = 1
    got = np.array(rotary(mx.array(x), mx.array(positions)))[:, 0]
    turned = got[pairs, first] + 1j * got[pairs, second]
    np.testing.assert_allclose(turned, gain * np.exp(1j * steps * rates), atol=1e-5, rtol=0)
