"""Pools are written in place, always, and never silently wrong."""

import copy

import mlx.core as mx
import numpy as np
import pytest

from helpers import address, call_arguments, normal, peak_growth, primitives, same_bits
from mlx_fused import Rotary, append_kv, moe, rope, rope_pool_fused

MIB = 1 << 20


def test_call_is_one_lazy_primitive_that_writes_nothing_until_evaluated(backend):
    arguments = call_arguments()
    outputs = rope_pool_fused(**arguments)
    assert primitives(*outputs) == ["RopePoolFused"]
    assert not arguments["v_pool"].any()
    mx.eval(outputs[0])
    assert same_bits(arguments["v_pool"][1:7:2], arguments["v"])


def test_returned_pools_have_the_address_of_the_given_ones(backend):
    arguments = call_arguments()
    *_, k_pool, v_pool = rope_pool_fused(**arguments)
    assert address(k_pool) == address(arguments["k_pool"])
    assert address(v_pool) == address(arguments["v_pool"])


def test_quantized_caches_keep_their_addresses(backend):
    caches = [mx.quantize(mx.zeros((2, 4, 2, 64)) + i, 32, 4) for i in range(2)]
    new = normal(3, 2, 64)
    returned = append_kv(new, new, *caches, mx.array([0, 1]), mx.array([0, 2, 3]))
    assert [[address(x) for x in c] for c in returned] == [[address(x) for x in c] for c in caches]


@pytest.mark.parametrize("evaluate", [mx.eval, mx.async_eval], ids=["one graph", "async_eval"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_no_pool_is_copied_while_references_and_readers_are_held(device, evaluate, compiled):
    arguments = call_arguments(capacity=64 * MIB // 512)
    pools = arguments.pop("k_pool"), arguments.pop("v_pool")

    def write(k_pool, v_pool):
        return rope_pool_fused(**arguments, k_pool=k_pool, v_pool=v_pool)[2:]

    def work():
        step, held = mx.compile(write) if compiled else write, [pools]
        for _ in range(20):
            reader = held[-1][0][:8].sum()
            held.append(step(*held[-1]))
            if evaluate is mx.async_eval:
                evaluate(reader, held[-1])
        mx.eval(held)

    assert peak_growth(work) < MIB


def test_call_allocates_only_the_rotated_outputs(device):
    arguments = call_arguments(tokens=4096, capacity=32768)
    growth = peak_growth(lambda: mx.eval(rope_pool_fused(**arguments)))
    assert growth == pytest.approx(arguments["q"].nbytes + arguments["k"].nbytes, rel=0.01)


def test_epilogue_allocates_only_its_outputs(device):
    inputs = normal(512, 8, 1024), normal(512, 8), normal(512, 1024), normal(1024)
    mx.eval(inputs)
    growth = peak_growth(lambda: mx.eval(moe.weighted_sum_rms_norm(*inputs, 1e-6)))
    assert growth == pytest.approx(2 * inputs[2].nbytes, rel=0.01)


def test_rope_reuses_a_donated_input_but_not_a_held_one(backend):
    x, options = normal(2, 4, 3, 64), {"traditional": False, "base": 1e4, "scale": 1, "offset": 5}
    before = address(x)
    kept = rope(x, 32, **options)
    assert address(kept) != before
    mx.synchronize()
    x = rope(x, 32, **options)
    assert address(x) == before
    assert same_bits(x, kept)


def test_epilogue_gives_the_same_bits_in_place(backend):
    experts, weights, gain = normal(3, 2, 4100), normal(3, 2), normal(4100)
    held, gate = normal(3, 4100), normal(3, 4100, seed=1)
    expected = moe.weighted_sum_rms_norm(experts, weights, held, gain, 1e-6)
    donated = moe.weighted_sum_rms_norm(experts, weights, held * 1, gain, 1e-6)
    assert all(map(same_bits, donated, expected))
    for product in (moe.silu_mul(gate * 1, held), moe.silu_mul(gate, held * 1)):
        assert same_bits(product, moe.silu_mul(gate, held))


def test_one_array_as_several_inputs_is_not_overwritten(backend):
    expected = call_arguments()
    expected["q"] = expected["v"] = expected["k"]
    x = expected["k"] * 1
    outputs = rope_pool_fused(**call_arguments(q=x, k=x, v=x))
    del x
    assert all(map(same_bits, outputs, rope_pool_fused(**expected)))


def test_whatever_shares_the_buffer_sees_the_write_and_a_snapshot_does_not(backend):
    arguments = call_arguments()
    pool = arguments["v_pool"]
    sharing, snapshot = [pool[:], copy.deepcopy(pool), mx.contiguous(pool)], mx.array(pool)
    mx.eval(sharing, snapshot)
    written = rope_pool_fused(**arguments)[3]
    mx.eval(written)
    assert all(same_bits(x, written) for x in sharing)
    assert written.any()
    assert not snapshot.any()


def test_depends_orders_a_read_of_the_array_that_both_pools_view(backend):
    kv = mx.zeros((16, 2, 2, 64))
    arguments = call_arguments(k_pool=kv[:, 0], v_pool=kv[:, 1])
    _, k_rot, *pools = rope_pool_fused(**arguments)
    rows = mx.depends(kv, pools)[1:7:2] * 1
    assert same_bits(rows, mx.stack([k_rot, arguments["v"]], axis=1))


@pytest.mark.parametrize("through_a_view", [False, True])
def test_depends_orders_a_write_after_a_slow_reader(backend, through_a_view):
    delay = normal(*[2048 if backend == "gpu" else 64] * 2) * 0.01
    for _ in range(10):
        pool = mx.zeros((16, 2, 64))
        mx.eval(pool, delay)
        reader = pool + 0 * (delay @ delay @ delay @ delay).sum()
        pool = mx.depends(pool, [reader])
        written = rope_pool_fused(
            **call_arguments(v_pool=pool[:16:1][None].squeeze(0) if through_a_view else pool)
        )
        mx.eval(written)
        assert not reader.any()
        assert written[3].any()


def overlapping_arguments():
    big = mx.zeros((32, 2, 64))
    words = mx.zeros((16, 2, 64), mx.int32)
    row = mx.zeros((1, 2, 64))
    packed, scales, _ = mx.quantize(big[:16] + 1, 64, 8)
    return {
        "one array as both pools": {"k_pool": big, "v_pool": big},
        "pools that share a row": {"k_pool": big[:16], "v_pool": big[15:31]},
        "pools that share rows, one reversed": {"k_pool": big[:16], "v_pool": big[30::-2]},
        "a broadcast pool": {"k_pool": mx.broadcast_to(row, (16, 2, 64))},
        "a broadcast pool plus one": {"v_pool": mx.broadcast_to(row, (16, 2, 64)) + 1},
        "a pool of sliding windows": {"k_pool": mx.as_strided(big, (16, 2, 64), (64, 64, 1))},
        "k as a view of its pool": {"k_pool": big[:16], "k": big[:3]},
        "q as a view of the V pool": {"v_pool": big[:16], "q": big[:6].reshape(3, 4, 64)},
        "slots inside a pool": {"k_pool": words.view(mx.float32), "slots": words[0, 0, :3]},
        "norm weights inside a pool": {"k_pool": big[:16], "k_norm": big[7, 1]},
        "one array as scales and biases": {"k_pool": (packed, scales, scales)},
    }


@pytest.mark.parametrize("name", overlapping_arguments())
def test_overlap_raises_and_writes_nothing(backend, name):
    arguments = call_arguments() | overlapping_arguments()[name]
    pools = [arguments[key] for key in ("k_pool", "v_pool") if isinstance(arguments[key], mx.array)]
    before = [np.array(pool) for pool in pools]
    with pytest.raises(ValueError, match=r"\[rope_pool_fused\] [kv]_pool.* is written in place"):
        mx.eval(rope_pool_fused(**arguments))
    assert all(map(np.array_equal, before, pools))


@pytest.mark.parametrize(
    ("shape", "k_view", "v_view"),
    [
        ((32, 2, 64), np.s_[:16], np.s_[16:]),
        ((32, 2, 64), np.s_[::2], np.s_[::-2]),
        ((64, 2, 64), np.s_[:32:2], np.s_[1::4]),
        ((16, 4, 64), np.s_[:, ::2], np.s_[:, 1::2]),
        ((16, 2, 128), np.s_[..., :64], np.s_[..., 64:]),
        ((16, 2, 128), np.s_[..., ::2], np.s_[..., 1::2]),
    ],
)
def test_interleaved_views_are_accepted(backend, shape, k_view, v_view):
    both = mx.zeros(shape)
    outputs = rope_pool_fused(**call_arguments(k_pool=both[k_view], v_pool=both[v_view]))
    assert all(map(same_bits, outputs, rope_pool_fused(**call_arguments())))


def test_rotary_keeps_its_own_copy_of_the_tables(backend):
    cos = mx.ones((4, 2, 32))
    rotary = Rotary.from_tables(cos[:, 0], mx.zeros((4, 32)))
    zeros, x = mx.zeros((1, 2, 32)), normal(1, 1, 64)
    index = mx.array([1])
    mx.eval(
        rope_pool_fused(zeros, zeros, zeros, index, index, cos, mx.zeros_like(cos), rope_base=2)
    )
    assert not cos[1].any()
    assert same_bits(rotary(x, index), x)


@pytest.mark.parametrize(
    ("index_dtype", "position", "slot"),
    [
        (mx.int32, 7, 15),
        (mx.int32, -3, -1),
        (mx.uint32, 2**32 - 1, 16),
        (mx.int64, 2**40 + 1, 0),
        (mx.int64, 7, 2**32 + 2),
    ],
)
@pytest.mark.parametrize("axes", [None, [0] * 32])
def test_lone_token_is_the_same_if_the_host_knows_its_indices(
    backend, index_dtype, position, slot, axes
):
    rotary = Rotary(64, base=1e4, axes=axes)
    known = (
        mx.array([[position]] if axes else [position], index_dtype),
        mx.array([slot], index_dtype),
    )
    pending = [(mx.repeat(x, 4, -1) + 0)[..., :1] for x in known]
    got, expected = (
        rope_pool_fused(**call_arguments(1, positions=p, slots=s, rope_base=None, rotary=rotary))
        for p, s in (known, pending)
    )
    assert all(map(same_bits, got, expected))
    assert got[3].any() == (0 <= slot < 16)
