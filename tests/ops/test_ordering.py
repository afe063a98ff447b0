"""What a write waits for, when mx.depends has put something before its pool."""

import mlx.core as mx
import pytest

from helpers import call_arguments, normal
from mlx_fused import Rotary, rope_pool_fused
from probe import launches, probing


def write(joint, value, tokens=1):
    """Fills slot `value % 8` of both halves of a joint cache. Returns all four results."""
    x, at = mx.full((tokens, 1, 8), float(value)), mx.full(tokens, value % 8)
    return rope_pool_fused(x, x, x, at, at, joint[:, 0], joint[:, 1], rotary=Rotary(0))


def on_the_pools(joint, value):
    return mx.depends(joint, list(write(joint, value)[2:]))


def on_the_queries(joint, value):
    return mx.depends(joint, [write(joint, value)[0]])


def on_a_reader(joint, value):
    q, _, keys, values = write(joint, value)
    return mx.depends(joint, [mx.softmax((q * keys).sum(-1), 0).T @ values[:, 0]])


def before_and_after(joint, value):
    return on_the_pools(mx.depends(joint, [joint.sum()]), value)


def through_views(joint, value):
    return on_the_pools(joint.reshape(-1).reshape(joint.shape), value)


@pytest.mark.parametrize(
    "step", [on_the_pools, on_the_queries, on_a_reader, before_and_after, through_views]
)
def test_lazy_loop_over_a_joint_cache_waits_for_no_more_as_it_goes_on(device, step):
    joint = mx.zeros((8, 2, 1, 8))
    for value in range(200):
        joint = step(joint, value)
    with probing():
        assert joint[:, :, 0, 0].T.tolist() == [list(range(192, 200))] * 2
        waits = [launch.waits_for for launch in launches()]
    assert len(waits) == 200
    assert max(waits) == max(waits[:3])


def test_every_reader_of_a_chain_is_waited_for(device):
    pool = mx.zeros((16, 2, 64))
    for seed in range(5):
        pool = mx.depends(pool, [normal(4, seed=seed).sum()])
    with probing():
        mx.eval(rope_pool_fused(**call_arguments(k_pool=pool)))
        assert [launch.waits_for for launch in launches()] == [5]


def test_write_to_another_cache_does_not_stand_for_the_chain(device):
    joint, other = (mx.depends(mx.zeros((8, 2, 1, 8)), [normal(4).sum()] * 3) for _ in "ab")
    joint = mx.depends(joint, [write(other, 0)[0]])
    with probing():
        mx.eval(write(joint, 1))
        assert [launch.waits_for for launch in launches()] == [3, 1 + 3]


def test_write_of_no_tokens_passes_its_readers_on_to_the_next(device):
    pool = mx.depends(mx.zeros((16, 2, 64)), [normal(4).sum()])
    pool = rope_pool_fused(**call_arguments(0, k_pool=pool))[2]
    with probing():
        mx.eval(rope_pool_fused(**call_arguments(k_pool=pool)))
        assert [launch.waits_for for launch in launches()] == [1]
