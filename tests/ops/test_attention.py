"""The promises of paged_attention that one call against the oracle cannot show."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from helpers import distance, normal, peak_growth, same_bits
from mlx_fused import Rotary, paged_attention, rope_pool_fused
from mlx_fused._backends import Variant
from mlx_fused._tools.families.attention.calls import AttentionCall
from mlx_fused._tools.verify.arrays import LAYOUTS
from mlx_fused._tools.verify.pools import FORMATS

BLOCK, BLOCKS = 16, 80


def attend(q, pools, sequences, width=None, **options):
    """Each sequence is its queries, its length and its blocks."""
    width = width or max(len(blocks) for *_, blocks in sequences)
    table = mx.array([[*blocks, *[-1] * (width - len(blocks))] for *_, blocks in sequences])
    lengths = mx.array([length for _, length, _ in sequences])
    starts = mx.cumsum(mx.array([0, *(queries for queries, *_ in sequences)]))
    return paged_attention(
        q, *pools, lengths, starts, block_table=table, return_lse=True, **options
    )


@pytest.mark.parametrize(("bits", "heads"), [(None, 3), (4, 3), (4, 2)])
@pytest.mark.parametrize("queries", [1, 3, 20])
def test_bits_of_a_sequence_do_not_depend_on_its_batch(backend, dtype, queries, bits, heads):
    pools = [normal(BLOCKS, BLOCK, 1, 128, dtype=dtype, seed=seed) for seed in (1, 2)]
    pools = [mx.quantize(pool, bits=bits) for pool in pools] if bits else pools
    q, blocks = normal(queries, heads, 128, dtype=dtype), range(40)
    own = (queries, 630, blocks)
    alone = attend(q, pools, [own])

    def check(before, after, **options):
        first, last = (sum(n for n, *_ in others) for others in (before, after))
        padded = mx.pad(q, ((first, last), (0, 0), (0, 0)), constant_values=3)
        got = attend(padded, pools, [*before, own, *after], **options)
        assert all(
            same_bits(x[first : first + queries], y) for x, y in zip(got, alone, strict=True)
        )

    check([], [], width=4000)
    check([(1, 1200, range(5, 80))], [(1, 3, [0])])  # They share its blocks.
    check([(4, 30, [7, 9])] * 3, [])
    check([(37, 50, range(70, 74))], [(0, 9, [1])])
    if queries == 1:
        table = mx.array([[*blocks]])
        assert same_bits(paged_attention(q, *pools, mx.array([630]), block_table=table), alone[0])


def test_bits_do_not_depend_on_where_the_blocks_lie_or_on_left_padding(backend, dtype):
    q, k, v = (normal(n, 2, 64, dtype=dtype, seed=n + i) for i, n in enumerate((2, 320, 320)))
    expected = attend(q, [k, v], [(2, 320, range(320))])[0]
    order = mx.random.permutation(20)
    scattered = [x.reshape(20, BLOCK, 2, 64)[mx.argsort(order)].swapaxes(1, 2) for x in (k, v)]
    assert same_bits(attend(q, scattered, [(2, 320, order.tolist())], layout="HND")[0], expected)
    padded = attend(q, [k, v], [(2, 357, [-1] * 37 + [*range(320)])], kv_starts=mx.array([37]))
    assert same_bits(padded[0], expected)


def test_bits_of_a_head_do_not_depend_on_the_heads_beside_it(backend):
    q, pool, lengths = normal(2, 20, 32), normal(2, 300, 10, 32), mx.array([300, 70])
    together = paged_attention(q, pool, pool, lengths)
    for head in (0, 7, 9):
        own, queries = pool[:, :, head : head + 1], slice(2 * head, 2 * head + 2)
        assert same_bits(paged_attention(q[:, queries], own, own, lengths), together[:, queries])


@pytest.mark.parametrize("formats", [(None, None), ((8, 32), (4, 64))])
def test_bits_do_not_depend_on_strides(backend, dtype, formats):
    call = AttentionCall((140, 20), (1, 17), (2, 1), k_format=formats[0], v_format=formats[1])
    expected = call(dtype)
    for view in LAYOUTS:
        assert all(map(np.array_equal, replace(call, view=view)(dtype), expected))


def test_views_of_one_array_give_the_bits_of_copies(backend, dtype):
    joint, q = normal(3, 50, 2, 2, 64, dtype=dtype), normal(3, 4, 64, dtype=dtype)
    views, lengths = (joint[:, :, 0], joint[:, :, 1]), mx.array([50, 3, 20])
    copies = map(mx.contiguous, views)
    assert same_bits(paged_attention(q, *views, lengths), paged_attention(q, *copies, lengths))


@pytest.mark.parametrize("index_dtype", [mx.int32, mx.uint32, mx.int64])
@pytest.mark.parametrize("lengths", [[150], [150, 7]])
def test_lengths_that_the_host_knows_give_the_same_bits(backend, lengths, index_dtype):
    q, pool = normal(len(lengths), 2, 8), normal(2, 200, 1, 8)
    known = mx.array(lengths, index_dtype)
    pending = (mx.pad(known, (0, 4)) + 0)[:-4]
    assert same_bits(*(paged_attention(q, pool, pool, x) for x in (known, pending)))


@pytest.mark.parametrize("queries", [1, 16, 17])
def test_128_000_keys_are_as_accurate_as_promised(device, dtype, queries):
    AttentionCall((128_000,), (queries,), (2, 1), 32)(dtype)  # Raises Mismatch.


@pytest.mark.parametrize("length", [4096, 4097])
def test_spans_grow_again_when_there_are_as_many_as_can_be(backend, length):
    with Variant(most_spans=8).forced():
        AttentionCall((length,) * 2, (1, 5), (1, 1), 72)(mx.float32)  # Raises Mismatch.


def test_more_spans_than_the_merge_takes_at_once(backend):
    with Variant(most_spans=512).forced():
        AttentionCall((34_000,), heads=(1, 1), size=72, sinks=9)(mx.float32)  # Raises Mismatch.


RAGGED = AttentionCall((5000, 3, 700, 60), (1, 1, 3, 20), (2, 1), 72)


@pytest.mark.parametrize("cores", [1, 7, 80, 1024])
def test_plan_for_any_number_of_cores_is_right(backend, cores):
    with Variant(cores=cores).forced():
        RAGGED(mx.bfloat16)  # Raises Mismatch.


@pytest.mark.parametrize("workers", [1, 3])
def test_bits_do_not_depend_on_the_number_of_workers(backend, workers):
    with Variant(most_workers=workers).forced():
        forced = RAGGED(mx.bfloat16)
    assert all(map(np.array_equal, forced, RAGGED(mx.bfloat16)))


def test_results_over_two_parts_of_a_sequence_merge_by_their_lse(backend):
    q, pool = normal(1, 4, 64), normal(1, 200, 2, 64)
    call = partial(paged_attention, q, pool, pool, return_lse=True)
    (head, a), (tail, b) = call(mx.array([90])), call(mx.array([200]), kv_starts=mx.array([90]))
    whole, lse = call(mx.array([200]))
    assert distance(mx.logaddexp(a, b), lse) < 1e-5
    merged = head * mx.exp(a - lse)[..., None] + tail * mx.exp(b - lse)[..., None]
    assert distance(merged, whole) < 1e-5


@pytest.mark.parametrize(
    ("size", "k_format", "v_size", "v_format"),
    [
        (576, (64, 4), 512, (64, 4)),
        (576, (64, 8), 512, (64, 8)),
        (192, None, 128, (64, 4)),
        (192, (32, 8), 64, (32, 8)),
        (64, None, 128, (64, 8)),
        (64, None, 256, (128, 8)),
        (256, None, 32, (32, 4)),
    ],
)
def test_head_size_of_a_quantized_v_is_worked_out(size, k_format, v_size, v_format):
    k, v = mx.zeros((1, 4, 1, size)), mx.zeros((1, 4, 1, v_size))
    pools = mx.quantize(k, *k_format) if k_format else k, mx.quantize(v, *v_format)
    assert paged_attention(mx.zeros((1, 1, size)), *pools, mx.array([4])).shape == (1, 1, v_size)


@pytest.mark.parametrize(("bits", "group_size"), FORMATS)
@pytest.mark.parametrize(("size", "v_size"), [(128, 256), (256, 128), (64, 128), (128, 128)])
def test_either_keyword_settles_the_format_of_v(bits, group_size, size, v_size):
    q, k, v = normal(1, 2, size), normal(1, 9, 1, size), normal(1, 9, 1, v_size)
    v, lengths = mx.quantize(v, group_size, bits), mx.array([9])
    expected = paged_attention(q, k, mx.dequantize(*v, group_size, bits), lengths)
    both = {"v_bits": bits, "v_group_size": group_size}
    for said in (both, *({name: value} for name, value in both.items())):
        assert distance(paged_attention(q, k, v, lengths, **said), expected) < 1e-5


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.usefixtures("exact_memory")
def test_200_steps_of_writing_and_attending_are_right_in_flat_memory(device, compiled):
    steps, rotary, table = 200, Rotary(64, base=1e4), mx.random.permutation(26).reshape(2, 13)
    q, k, v = (normal(steps, 2, heads, 64, seed=i) for i, heads in enumerate((4, 2, 2)))

    def step(q, k, v, position, *pools):
        slots = table[:, position[0] // BLOCK] * BLOCK + position % BLOCK
        q, _, *pools = rope_pool_fused(q, k, v, position, slots, *pools, rotary=rotary)
        return paged_attention(q, *pools, position + 1, block_table=table), pools

    step = mx.compile(step) if compiled else step
    pools, outs, held = [mx.full((26, BLOCK, 2, 64), mx.nan) for _ in "kv"], [], {}
    for i in range(steps):
        out, pools = step(q[i], k[i], v[i], mx.array([i, i]), *pools)
        mx.async_eval(out)
        outs.append(out)
        if i in (99, 199):
            mx.synchronize()
            held[i] = mx.get_active_memory()
    # Only the outputs are kept.
    assert held[199] - held[99] <= 100 * max(out.nbytes, 16 << 10)

    q, k, v = (x.transpose(1, 2, 0, 3) for x in (q, k, v))
    q, k = (mx.fast.rope(x, 64, traditional=False, base=1e4, scale=1, offset=0) for x in (q, k))
    stock = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125, mask="causal")
    assert distance(mx.stack(outs, axis=2), stock) < 1e-4


def test_calls_that_are_queued_together_take_turns_with_one_scratch_array(device):
    pool, lengths = normal(1, 8192, 1, 64), mx.array([8192, 300, 70, 2000])
    table, queries = mx.zeros((4, 1), mx.int32), [normal(4, 32, 64, seed=i) for i in range(24)]
    mx.eval(pool, lengths, table, queries)

    def calls():
        return [paged_attention(q, pool, pool, lengths, block_table=table) for q in queries]

    alone, together = calls(), calls()
    one = max(peak_growth(partial(mx.eval, out)) for out in alone)
    assert peak_growth(partial(mx.eval, together)) < 6 * one
    assert all(map(same_bits, together, alone))


def test_shapeless_compile_takes_other_batches(device):
    compiled = mx.compile(paged_attention, shapeless=True)
    for count in (1, 3):
        pool = normal(count, 150, 1, 8)
        arguments = normal(count, 2, 8), pool, pool, mx.arange(count) + 140
        assert same_bits(compiled(*arguments), paged_attention(*arguments))


def test_compile_keeps_calls_with_other_options_apart(device):
    q, pool, lengths = normal(1, 2, 8), normal(1, 9, 1, 8), mx.array([9])
    options = [{}, {"scale": 2}, {"window_size": 2}, {"softcap": 0.1}, {"kv_starts": lengths - 3}]

    def calls(q):
        return [paged_attention(q, pool, pool, lengths, **one) for one in options]

    assert all(map(same_bits, mx.compile(calls)(q), calls(q)))


def test_threads_attend_on_streams_of_their_own(device):
    q, pool, lengths = normal(2, 4, 64), normal(2, 600, 2, 64), mx.array([600, 300])
    mx.eval(q, pool, expected := paged_attention(q, pool, pool, lengths))
    where = mx.default_device()

    def work(_):
        mx.eval(out := paged_attention(q, pool, pool, lengths, stream=mx.new_stream(where)))
        return out

    with ThreadPoolExecutor(3) as threads:
        assert all(same_bits(out, expected) for out in threads.map(work, range(6)))


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap"])
def test_transforms_are_refused_in_plain_words(transform):
    q, pool = normal(1, 2, 8), normal(1, 9, 1, 8)

    def total(q):
        return paged_attention(q, pool, pool, mx.array([9])).sum()

    apply = {
        "grad": lambda: mx.grad(total)(q),
        "jvp": lambda: mx.jvp(total, [q], [q]),
        "vmap": lambda: mx.vmap(total)(q[None]),
    }[transform]
    with pytest.raises(ValueError, match=rf"\[paged_attention\] .* not support .*{transform}"):
        apply()
