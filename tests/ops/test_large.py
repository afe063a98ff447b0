"""Offsets past 2^31 and 2^32 elements."""

import itertools
import os

import mlx.core as mx
import pytest

from helpers import normal, same_bits
from mlx_fused import Rotary, append_kv, copy_blocks, moe, paged_attention, rope, rope_pool_fused

# Tests that hold gigabytes run one after another, even under pytest-xdist.
pytestmark = pytest.mark.xdist_group("large")

GIB = 1 << 30
ROWS = 2**22 + 8  # Of 1,024 elements each.
FAR_ROWS = [2**21 + 1, 2**22 + 3]
SEEDS = itertools.count()  # So that no test finds the rows of an earlier one.
WRAPPED_ROWS = [1, 3]  # Where those would land with 32-bit offsets.


def require_memory(gibibytes):
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if mx.default_device() == mx.gpu:
        info = mx.device_info()
        total = info.get("max_buffer_length") or info.get("total_memory") or total
    if total < 1.5 * gibibytes * GIB:
        pytest.skip(f"needs {1.5 * gibibytes:.0f} GiB of memory in one piece")


@pytest.fixture(scope="module")
def kept():
    arrays = {}
    yield arrays
    arrays.clear()
    mx.clear_cache()


@pytest.fixture
def huge(backend, kept):
    """More than 2^32 elements. Tests write only to rows of their own, and none to WRAPPED_ROWS."""
    require_memory(8)
    device = str(mx.default_device())
    if device not in kept:
        kept.clear()
        kept[device] = mx.zeros((ROWS, 1024), mx.float16)
    return kept[device]


def rows(x, indices):
    return mx.stack([x[i] for i in indices])


@pytest.mark.parametrize("layout", ["flat", "NHD", "HND", "ragged"])
def test_far_slots_are_written_there_and_nowhere_else(huge, layout):
    both = huge.reshape(ROWS, 2, 4, 128)
    k, v = (normal(2, 4, 128, dtype=mx.float16, seed=next(SEEDS)) for _ in "kv")
    pools = [both[:, 0], both[:, 1]]
    if layout != "flat":
        pools = [mx.expand_dims(pool, 2 if layout == "HND" else 1) for pool in pools]
    slots = mx.array(FAR_ROWS)
    if layout == "ragged":
        pools = append_kv(k, v, *pools, slots * 0, mx.arange(3), block_table=slots[:, None])
    else:
        options = {"rotary": Rotary(0), "layout": "HND" if layout == "HND" else "NHD"}
        pools = rope_pool_fused(k, k, v, slots, slots, *pools, **options)[2:]
    mx.eval(pools)
    assert same_bits(rows(both, FAR_ROWS), mx.stack([k, v], axis=1))
    assert not rows(both, WRAPPED_ROWS).any()


def test_inputs_are_read_at_far_offsets(huge):
    x = normal(3, 1, 512, dtype=mx.float16, seed=next(SEEDS))
    slots = mx.array([4, 2**21 + 5, 2**22 + 6])
    pools = huge[:, None, :512], huge[:, None, 512:]
    mx.eval(rope_pool_fused(x, x, x, slots, slots, *pools, rotary=Rotary(0)))
    far, near = huge[4 :: 2**21 + 1, :512], x[:, 0]
    rotary, weights = Rotary(512, base=1e4), mx.array([1.0, 2.0, 3.0])
    token, choices = x[0, 0, :32], mx.array([2, 0, 1])

    def experts(y, is_quantized):
        """The three rows are three experts. Their scales and biases lie among their words."""
        up, down = y.reshape(3, 16, 32), y.reshape(3, 32, 16)
        if is_quantized:
            words = y.view(mx.uint32)[:, :64].reshape(3, 16, 4)
            up = words, y[:, 128:144, None], y[:, 144:160, None]
        return moe.experts(token / 64, choices, weights, None, up, down)

    for op in (
        lambda y: rotary(y[:, None], slots),
        lambda y: rotary(y[None], slots[:1]),
        lambda y: rope(y[:, None, None], 8, traditional=True, base=2, scale=1, offset=slots),
        lambda y: moe.silu_mul(y, y),
        lambda y: moe.weighted_sum(y, weights),
        lambda y: moe.weighted_sum(y[:, None], weights[:, None], y),
        lambda y: moe.route(y, 2)[1],
        lambda y: experts(y, False),
        lambda y: experts(y, True),
    ):
        assert same_bits(op(far), op(near))


def test_rope_writes_more_than_2_to_the_31_elements(device, kept):
    kept.clear()
    require_memory(4)
    heads, row = 2**14 + 1, normal(1, 1, 1024, 128, dtype=mx.bfloat16)
    options = {"traditional": False, "base": 1e4, "scale": 1.0, "offset": 3}
    result = rope(mx.broadcast_to(row, (1, heads, 1024, 128)), 128, **options)
    assert result.size > 2**31
    for head in (0, 2**13, heads - 1):
        assert same_bits(result[:, head] * 1, rope(row, 128, **options)[:, 0])
    del result
    mx.clear_cache()


@pytest.mark.parametrize("layout", ["flat", "NHD", "HND"])
def test_far_blocks_are_copied_and_attended_to(huge, layout):
    both, near, far = huge.reshape(ROWS, 2, 4, 128), mx.array([40, 41]), mx.array(FAR_ROWS) + 2
    k, v = (normal(2, 4, 128, dtype=mx.float16, seed=next(SEEDS)) for _ in "kv")
    pools = rope_pool_fused(k, k, v, near, near, both[:, 0], both[:, 1], rotary=Rotary(0))[2:]
    mx.eval(pools := copy_blocks(pools, near, far))
    assert same_bits(rows(both, far.tolist()), mx.stack([k, v], axis=1))

    if layout != "flat":
        pools = [mx.expand_dims(pool, 2 if layout == "HND" else 1) for pool in pools]
    q, lengths = normal(1, 4, 128, dtype=mx.float16), mx.array([2])
    options = {"block_table": far[None], "layout": "HND" if layout == "HND" else "NHD"}
    out = paged_attention(q, *pools, lengths, **options)
    assert same_bits(out, paged_attention(q, k[None], v[None], lengths))
