"""copy_blocks writes in place, by the rules of the other ops that do."""

import mlx.core as mx
import pytest

from helpers import address, normal, same_bits
from mlx_fused import copy_blocks

FIRST, SECOND, THIRD = (mx.array([i]) for i in range(3))


def numbered(blocks=4):
    mx.eval(pool := mx.arange(float(blocks))[:, None] + mx.zeros((blocks, 1024)))
    return pool


def test_pool_is_written_in_place_and_only_when_a_result_is_evaluated(backend):
    pools = [numbered() for _ in range(30)]
    results = copy_blocks(pools, FIRST, THIRD)
    assert pools[29][2, 0] == 2
    mx.eval(results[0])
    assert pools[29][2, 0] == 0
    assert list(map(address, results)) == list(map(address, pools))


def test_copies_in_a_lazy_chain_keep_their_order(backend):
    pools = [numbered(40)]
    for block in range(39, 0, -1):
        pools = copy_blocks(pools, mx.array([block]), mx.array([block - 1]))
    assert (pools[0] == 39).all()


def test_copy_waits_for_the_readers_that_its_pool_depends_on(device):
    pool = numbered()
    reader = pool[2] + (normal(512, 512) @ normal(512, 512)).sum() * 0
    (pool,) = copy_blocks([mx.depends(pool, [reader])], FIRST, THIRD)
    mx.eval(pool)
    assert (reader == 2).all()
    assert (pool[2] == 0).all()


@pytest.mark.parametrize("dtype", [mx.bool_, mx.uint8, mx.int64, mx.complex64])
def test_any_dtype_is_copied(backend, dtype):
    mx.eval(pool := mx.arange(21).reshape(3, 7).astype(dtype))
    mx.eval(expected := pool[mx.array([0, 1, 0])])
    assert mx.array_equal(copy_blocks([pool], FIRST, THIRD)[0], expected)


def test_interleaved_views_are_copied(backend):
    mx.eval(joint := normal(3, 2, 8))
    mx.eval(expected := joint[mx.array([0, 0, 2])])
    views = copy_blocks([joint[:, 0], joint[:, 1]], FIRST, SECOND)
    assert same_bits(mx.depends(joint, views), expected)


def test_pools_that_overlap_are_refused_and_nothing_is_written(backend):
    pools = [numbered() for _ in range(30)]
    with pytest.raises(ValueError, match=r"pools\[30\] is written in place.* overlaps pools\[1\]"):
        mx.eval(copy_blocks([*pools, pools[1][:, :8]], FIRST, THIRD))
    assert pools[0][2, 0] == 2


@pytest.mark.parametrize("shapeless", [False, True])
def test_compile_takes_pools_that_are_arguments(device, shapeless):
    pools = [numbered(), mx.quantize(numbered())]
    plain, triple = mx.compile(copy_blocks, shapeless=shapeless)(pools, THIRD, FIRST)
    assert plain[:, 0].tolist() == mx.dequantize(*triple)[:, 0].tolist() == [2, 1, 2, 3]


def test_transforms_refuse_what_they_would_get_wrong():
    pool = numbered()
    with pytest.raises(ValueError, match=r"pools\[0\] was captured"):
        mx.compile(lambda sources: copy_blocks([pool], sources, THIRD))(FIRST)
    with pytest.raises(ValueError, match=r"(does not support|supports neither) grad"):
        mx.grad(lambda x: copy_blocks([x], FIRST, THIRD)[0].sum())(pool)
    with pytest.raises(ValueError, match=r"(does not support|neither grad nor) vmap"):
        mx.vmap(lambda x: copy_blocks([x], FIRST, THIRD)[0])(pool[None])
