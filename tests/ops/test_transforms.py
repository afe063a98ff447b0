"""mx.compile, grad, jvp and vmap; streams and threads."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import mlx.core as mx
import pytest

from helpers import call_arguments, distance, normal, primitives, same_bits
from mlx_fused import Rotary, append_kv, locate_tokens, rope, rope_pool_fused
from toolchain import run

OPTIONS = {"traditional": False, "base": 1e4, "scale": 1.0}


@pytest.mark.parametrize("shapeless", [False, True])
def test_compiled_call_gives_the_eager_bits_at_each_size(backend, shapeless):
    compiled = mx.compile(lambda arguments: rope_pool_fused(**arguments), shapeless=shapeless)
    for tokens, slots in ((3, 16), (5, 32), (1, 16)):
        got = compiled(call_arguments(tokens, capacity=slots))
        assert all(map(same_bits, got, rope_pool_fused(**call_arguments(tokens, capacity=slots))))


def test_shapeless_compile_keeps_the_count_that_locate_tokens_was_traced_with():
    def positions(x):
        return locate_tokens(mx.array([4]), mx.array([0, 9]), len(x), block_size=16)[0]

    compiled = mx.compile(positions, shapeless=True)
    assert [compiled(mx.zeros(count)).tolist() for count in (2, 3)] == [[4, 5], [4, 5]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"positions": mx.arange(4)}, "positions must have shape"), ({"size": 128}, "stay the same")],
)
def test_shapeless_compile_checks_new_shapes(changes, message):
    compiled = mx.compile(lambda arguments: rope_pool_fused(**arguments), shapeless=True)
    compiled(call_arguments())
    with pytest.raises(ValueError, match=message):
        compiled(call_arguments(**changes))


def test_compile_accepts_pools_from_inputs_and_views_of_them(backend):
    state, arguments = [mx.zeros((16, 2, 2, 64))], call_arguments()

    @partial(mx.compile, inputs=state, outputs=state)
    def step(slots):
        pools = state[0][:, 0], state[0][:, 1]
        for at in (slots, slots + 8):
            changes = {"slots": at, "k_pool": pools[0], "v_pool": pools[1]}
            pools = rope_pool_fused(**arguments | changes)[2:]
        state[0] = mx.depends(state[0], list(pools))

    step(mx.array([0, 1, 2]))
    assert same_bits(state[0][:3, 1], arguments["v"])
    assert same_bits(state[0][8:11, 1], arguments["v"])


@pytest.mark.parametrize(
    "make_pool",
    [
        lambda given, captured: mx.zeros((16, 2, 64)),
        lambda given, captured: captured,
        lambda given, captured: mx.zeros_like(given),
        lambda given, captured: given * 0,
        lambda given, captured: mx.array(given),
    ],
    ids=["zeros", "captured", "zeros_like", "computed", "snapshot"],
)
def test_compile_refuses_a_pool_that_it_could_merge_or_keep(make_pool):
    arguments = call_arguments()

    def layer(given):
        return rope_pool_fused(
            **arguments | {"k_pool": given, "v_pool": make_pool(given, arguments["v_pool"])}
        )

    with pytest.raises(ValueError, match="function's arguments or inputs=, but v_pool was"):
        mx.compile(layer)(arguments["k_pool"])


@pytest.mark.parametrize(
    "variation",
    [{"base": 10000.5}, {"traditional": True}, {"scale": 0.5}, {"offset": 8}, {"dims": 32}],
    ids=str,
)
def test_compile_keeps_apart_calls_that_differ_in_one_parameter(backend, variation):
    def both(x):
        plain = OPTIONS | {"dims": 64, "offset": 7000}
        return rope(x, **plain) - rope(x, **plain | variation)

    x = normal(1, 2, 3, 64)
    assert both(x).any()
    assert same_bits(mx.compile(both)(x), both(x))


def test_close_bases_give_their_own_results_eager_and_compiled(backend):
    def rotate(arguments):
        first = rope_pool_fused(**arguments)
        second = rope_pool_fused(**arguments | {"rope_base": 10000.5})
        return first[0], second[0]

    arguments = call_arguments(positions=mx.array([9999, 5, 77777]))
    for results in (rotate(arguments), mx.compile(rotate)(arguments)):
        for base, got in zip((10000.0, 10000.5), results, strict=True):
            assert same_bits(got, Rotary(64, base=base)(arguments["q"], arguments["positions"]))
        assert not same_bits(*results)


def test_ragged_ops_compile(backend):
    def step(k, k_cache, v_cache, seqlens, starts):
        slots = locate_tokens(seqlens, starts, 3, block_size=4)[1]
        other = locate_tokens(seqlens, starts, 3, block_size=8)[1]
        return other - slots, *append_kv(k, k, k_cache, v_cache, seqlens, starts)

    def arguments():
        caches = mx.zeros((2, 4, 2, 8)), mx.zeros((2, 4, 2, 8))
        return normal(3, 2, 8), *caches, mx.array([1, 2]), mx.array([0, 2, 3])

    assert all(map(same_bits, mx.compile(step, shapeless=True)(*arguments()), step(*arguments())))


@pytest.mark.parametrize("transformed", [["q"], ["q", "k_pool", "v_pool"]], ids=["q", "pools too"])
@pytest.mark.parametrize("transform", ["grad", "vmap"])
def test_writing_op_refuses_grad_and_vmap_in_plain_words(transform, transformed):
    arguments = call_arguments()

    def loss(varied):
        return rope_pool_fused(**arguments | varied)[0].sum()

    varied = {name: arguments[name] for name in transformed}
    if transform == "vmap":
        varied = {name: x[None] for name, x in varied.items()}
    with pytest.raises(ValueError, match=f"writes its pools in place, so .*{transform}"):
        getattr(mx, transform)(loss)(varied)


def test_validate_is_refused_inside_a_transform():
    with pytest.raises(ValueError, match=r"validate=True .* inside a transform"):
        mx.compile(lambda arguments: rope_pool_fused(**arguments, validate=True))(call_arguments())


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize("dims", [16, 10])
@pytest.mark.parametrize("lazy_freqs", [False, True])
def test_rope_has_the_derivatives_of_mx_fast_rope(backend, traditional, dims, lazy_freqs):
    freqs = mx.arange(1, dims // 2 + 1) * 1.5 if lazy_freqs else None
    options = {"traditional": traditional, "base": None if lazy_freqs else 1e4, "freqs": freqs}
    options |= {"dims": dims, "scale": 0.5, "offset": mx.array([3, -9])}
    # On CUDA, mx.fast.rope gets negative positions wrong.
    ours, stock = partial(rope, **options), partial(mx.fast.rope, **options, stream=mx.cpu)
    x, direction = normal(2, 3, 4, 16), normal(2, 3, 4, 16, seed=1)

    def second_order(op):
        return mx.grad(lambda y: (mx.grad(lambda z: (op(z) ** 3).sum())(y) * direction).sum())(x)

    assert (
        distance(mx.vjp(ours, [x], [direction])[1][0], mx.vjp(stock, [x], [direction])[1][0]) < 1e-5
    )
    assert distance(mx.jvp(ours, [x], [direction])[1][0], stock(direction)) < 1e-5
    assert distance(second_order(ours), second_order(stock)) < 1e-3


def test_rotary_gradient_includes_mscale(backend):
    rotary, positions = Rotary(8, base=100.0, mscale=1.5, start=2), mx.array([4, 900])
    x = normal(2, 3, 12)
    gradient = mx.grad(lambda y: rotary(y, positions).square().sum())(x)
    assert distance(gradient, 2 * x * mx.array([1] * 2 + [2.25] * 8 + [1] * 2)) < 1e-5


def test_gradient_with_respect_to_freqs_is_refused():
    x, options = normal(1, 2, 4), {"traditional": False, "base": None, "scale": 1.0, "offset": 0}
    with pytest.raises(ValueError, match="no gradient with respect to freqs"):
        mx.grad(lambda freqs: rope(x, 4, freqs=freqs, **options).sum())(mx.ones(2))


def assert_vmap_equals_a_loop(op, inputs, axes):
    size = next(x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None)
    looped = [
        op(*(x if a is None else mx.take(x, i, a) for x, a in zip(inputs, axes, strict=True)))
        for i in range(size)
    ]
    assert same_bits(mx.vmap(op, in_axes=axes)(*inputs), mx.stack(looped))


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        (((2, 3, 5, 4, 8), (), (4,)), (2, None, None)),
        (((2, 4, 8, 5), (2,), (4,)), (3, None, None)),
        (((5, 2, 4, 8), (5,), (4,)), (0, 0, None)),
        (((2, 3, 4, 8), (2, 5), (4,)), (None, 1, None)),
        (((5, 2, 4, 8), (1,), (5, 4)), (0, None, 0)),
    ],
)
def test_vmap_of_rope_equals_a_loop(backend, shapes, axes):
    def op(x, offset, freqs):
        return rope(x, 8, traditional=False, base=None, scale=1.0, offset=offset, freqs=freqs)

    x, offset, freqs = (normal(*shape) for shape in shapes)
    assert_vmap_equals_a_loop(op, (x, (offset * 50).astype(mx.int32), freqs), axes)


@pytest.mark.parametrize("rows", [(), (2,)], ids=["plain", "axes"])
def test_vmap_of_rotary_equals_a_loop(backend, rows):
    rotary = Rotary(8, base=100.0, axes=[0, 1, 1, 0] if rows else None)
    positions = (normal(5, *rows, 3) * 50).astype(mx.int32)
    assert_vmap_equals_a_loop(rotary, (normal(3, 5, 2, 8), positions), (1, 0))
    assert_vmap_equals_a_loop(rotary, (normal(3, 5, 2, 8), positions[0]), (1, None))


def test_rope_evaluates_nothing_and_copies_no_transposed_input():
    x, freqs, offset = normal(2, 3, 4, 8), mx.arange(4.0), mx.array([1, 2])
    mx.eval(x, freqs)
    result = rope(
        x.swapaxes(1, 2),
        8,
        traditional=False,
        base=None,
        scale=1,
        offset=-offset,
        freqs=mx.exp(freqs),
    )
    assert sorted(primitives(result)) == ["Exp", "FusedRope", "Negative", "Transpose"]


def test_compiled_rope_follows_its_shapes_and_offset(backend):
    def op(x, offset):
        return rope(x, 8, offset=offset, **OPTIONS)

    compiled = mx.compile(op, shapeless=True)
    for batch in (1, 3):
        inputs = normal(batch, 2, batch + 1, 8), mx.arange(batch) * 9
        assert same_bits(compiled(*inputs), op(*inputs))


def test_two_streams_at_once(device):
    streams = [mx.new_stream(mx.default_device()) for _ in range(2)]
    expected = rope_pool_fused(**call_arguments(2000, capacity=4096))
    results = [
        rope_pool_fused(**call_arguments(2000, capacity=4096), stream=stream)
        for stream in streams * 4
    ]
    mx.eval(results)
    assert all(all(map(same_bits, result, expected)) for result in results)


@pytest.mark.parametrize("where", [mx.cpu, mx.Device(mx.cpu)], ids=["type", "device"])
def test_stream_may_be_a_device(where):
    with mx.stream(mx.cpu):
        expected = rope_pool_fused(**call_arguments())
    assert all(map(same_bits, rope_pool_fused(**call_arguments(), stream=where), expected))


def test_several_threads_at_once(device):
    where, rotary = mx.default_device(), Rotary(64, base=1e4)

    def work(_):
        with mx.stream(where):
            outputs = rope_pool_fused(
                **call_arguments(2000, capacity=4096, rope_base=None), rotary=rotary
            )
            mx.eval(outputs)
        mx.clear_streams()
        return outputs

    expected = rope_pool_fused(**call_arguments(2000, capacity=4096))
    with ThreadPoolExecutor(4) as pool:
        assert all(all(map(same_bits, got, expected)) for got in pool.map(work, range(4)))


def resident_bytes():
    if (statm := Path("/proc/self/statm")).exists():
        return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return int(run("ps", "-o", "rss=", "-p", os.getpid())) * 1024


def test_100_000_calls_leave_memory_flat(device):
    arguments = call_arguments(1)

    def calls(count):
        for index in range(count):
            outputs = rope_pool_fused(**arguments | {"rope_base": 1e4 + index // 100})
            arguments["k_pool"], arguments["v_pool"] = outputs[2:]
            rope_pool_fused(**arguments)  # Dropped unevaluated, with its cycle of siblings.
            if index % 50 == 49:
                mx.eval(outputs)
        mx.synchronize()
        gc.collect()
        return mx.get_active_memory(), resident_bytes()

    warm, after = calls(5_000), calls(100_000)
    assert after[0] - warm[0] < 64 << 10
    assert after[1] - warm[1] < 16 << 20
    assert same_bits(arguments["v_pool"][1], arguments["v"][0])
