"""Small inputs and comparisons that many tests share."""

import io
import re

import mlx.core as mx
import numpy as np
import pytest

from mlx_fused._extension import ext
from mlx_fused._tools.verify.arrays import bits_of


def normal(*shape, dtype=mx.float32, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return mx.array(values).astype(dtype)


def call_arguments(tokens=3, size=64, capacity=16, dtype=mx.float32, **changes):
    """Keywords for a valid call of rope_pool_fused."""
    arguments = {
        "q": normal(tokens, 4, size, dtype=dtype),
        "k": normal(tokens, 2, size, dtype=dtype, seed=1),
        "v": normal(tokens, 2, size, dtype=dtype, seed=2),
        "positions": mx.arange(tokens) * 7 + 1,
        "slots": mx.arange(tokens) * 2 + 1,
        "k_pool": mx.zeros((capacity, 2, size), dtype),
        "v_pool": mx.zeros((capacity, 2, size), dtype),
    }
    mx.eval(arguments)
    return arguments | {"rope_base": 1e4} | changes


def same_bits(a, b):
    return a.dtype == b.dtype and np.array_equal(bits_of(a), bits_of(b))


def distance(a, b):
    assert a.shape == b.shape
    return mx.abs(a.astype(mx.float32) - b.astype(mx.float32)).max().item()


def peak_growth(work):
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    work()
    mx.synchronize()
    return mx.get_peak_memory() - before


def huge(*shape):
    return mx.broadcast_to(mx.array(0.0), shape)


def refused(op, arguments, kind, message):
    with pytest.raises(kind, match=rf"^\[{op.__name__}\] .*{message}"):
        op(**arguments)


def address(x):
    mx.eval(x)
    return ext.backend_for(mx.default_device() == mx.gpu).address(x)


def primitives(*outputs):
    """The names of the primitives that evaluating `outputs` would run."""
    dot = io.StringIO()
    mx.export_to_dot(dot, *outputs)
    return re.findall(r'label ="(\w+)', dot.getvalue())
