"""Random geometries and index arrays, against the oracle."""

import mlx.core as mx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from helpers import normal
from mlx_fused import paged_attention, rope_pool_fused
from mlx_fused._backends import Variant
from mlx_fused._tools.families.attention.calls import AttentionCall
from mlx_fused._tools.families.blocks.cases import CopyCall
from mlx_fused._tools.families.delta.calls import StepCall
from mlx_fused._tools.families.experts.calls import ExpertsCall
from mlx_fused._tools.families.moe.calls import SiluCall, SumCall
from mlx_fused._tools.families.rope.calls import AppendCall, PoolCall, RopeCall
from mlx_fused._tools.families.rope.oracle import RotarySpec
from mlx_fused._tools.families.router.cases import RouteCall
from mlx_fused._tools.verify.arrays import DTYPES, LAYOUTS
from mlx_fused._tools.verify.pools import FORMATS, Pools

dtypes = st.sampled_from(list(DTYPES.values()))
views = st.one_of(st.just("contiguous"), st.sampled_from(LAYOUTS))
variants = st.builds(Variant, split=st.booleans(), heads_per_thread=st.sampled_from([0, 1, 2, 4]))
int32s = st.integers(-(2**31), 2**31 - 1)
int64s = st.integers(-(2**63), 2**63 - 1)


def exactly(count, elements):
    return st.lists(elements, min_size=count, max_size=count)


@st.composite
def rotations(draw, size):
    # A coarse grain keeps the wide accesses in play.
    grain = draw(st.sampled_from([1, 4, 8]))
    dims = 2 * grain * draw(st.integers(0, size // (2 * grain)))
    return RotarySpec(
        dims,
        base=draw(st.floats(1.5, 1e9)),
        traditional=draw(st.booleans()),
        scale=draw(st.sampled_from([1.0, -0.37])),
        mscale=draw(st.sampled_from([1.0, 1.3])),
        start=grain * draw(st.integers(0, (size - dims) // grain)),
    )


@st.composite
def pool_calls(draw):
    formats = [draw(st.none() | st.sampled_from(FORMATS)) for _ in "kv"]
    size, v_size = (
        draw(st.integers(1, 3)) * format[1]
        if format
        else draw(st.integers(1, 20)) * draw(st.sampled_from([1, 8]))
        for format in formats
    )
    tokens = draw(st.integers(1, 12))
    layout = draw(st.sampled_from(["flat", "NHD", "HND"]))
    return PoolCall(
        tokens,
        (draw(st.integers(0, 9)), draw(st.integers(1, 5))),
        size,
        v_size,
        draw(rotations(size)),
        draw(exactly(tokens, int32s)),
        draw(exactly(tokens, st.integers(-2, 22) | int64s)),
        Pools(layout, draw(st.integers(1, 5)), draw(st.integers(1, 5)), draw(views), *formats),
        draw(views),
        mx.int64,
        draw(views),
        draw(st.sampled_from(["", "q", "k", "qk"])),
    )


@given(pool_calls(), dtypes, variants)
def test_any_call_matches_the_oracle(backend, call, dtype, variant):
    with variant.forced():
        call(dtype)


@given(st.data(), dtypes, st.booleans())
def test_any_ragged_batch_stays_inside_its_slots(backend, data, dtype, rising):
    sequences, columns = data.draw(st.integers(1, 6)), data.draw(st.integers(1, 3))
    starts = data.draw(
        exactly(sequences + 1, st.integers(0, 14) if rising else st.integers(-3, 14) | int64s)
    )
    AppendCall(
        data.draw(exactly(sequences, st.integers(-1, 12) | st.integers(-(2**62), 2**62))),
        sorted(starts) if rising else starts,
        12,
        data.draw(st.none() | exactly(sequences, exactly(columns, st.integers(-1, 8) | int64s))),
        Pools(data.draw(st.sampled_from(["NHD", "HND"])), 7, 4),
        size=8,
        index_dtype=mx.int64,
        rising=rising,
    )(dtype)


@given(
    exactly(8, st.floats(1, 2.0**100, width=32) | st.floats(-(2.0**40), -1, width=32)),
    st.floats(-1, 1),
    st.integers(-(2**31), 2**31 - 4),
)
def test_any_lazy_freqs_keep_the_error_bound(backend, freqs, scale, offset):
    RopeCall((1, 2, 3, 16), RotarySpec(16, freqs=freqs, scale=scale), offset)(mx.float32)


@given(
    st.lists(st.integers(1, 4), max_size=3), st.integers(0, 10), st.integers(1, 300), views, dtypes
)
def test_any_epilogue_matches_the_oracle(backend, tokens, experts, width, view, dtype):
    SumCall(tuple(tokens), experts, width, view)(dtype)
    SiluCall((*tokens, width), view)(dtype)


@st.composite
def slices(draw, length, count):
    step = draw(st.integers(1, (length - 1) // (count - 1)))
    first = draw(st.integers(0, length - 1 - step * (count - 1)))
    return slice(first, first + step * (count - 1) + 1, step), draw(st.sampled_from([1, -1]))


@given(exactly(2, st.tuples(slices(9, 3), slices(5, 2), slices(9, 4))))
def test_two_views_are_refused_exactly_when_they_share_an_element(views):
    def view(x, axes):
        return x[tuple(part for part, _ in axes)][
            tuple(slice(None, None, sign) for _, sign in axes)
        ]

    numbers = np.arange(9 * 5 * 9).reshape(9, 5, 9)
    shared = np.intersect1d(*(view(numbers, axes) for axes in views)).size > 0
    both, x, index = mx.zeros(numbers.shape), normal(1, 2, 4), mx.array([0])
    try:
        mx.eval(
            rope_pool_fused(x, x, x, index, index, *(view(both, a) for a in views), rope_base=2)
        )
        refused = False
    except ValueError:
        refused = True
    assert refused == shared


@st.composite
def attention_calls(draw):
    count, kv_heads = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    formats = draw(exactly(2, st.none() | st.sampled_from(FORMATS)))
    size = 128 if any(formats) else draw(st.sampled_from([8, 32, 64]) | st.integers(1, 150))
    causal = draw(st.booleans())
    return AttentionCall(
        lengths=draw(exactly(count, st.integers(0, 330))),
        queries=draw(st.none() | exactly(count, st.integers(0, 3) | st.integers(14, 24))),
        heads=(kv_heads * draw(st.integers(1, 5)), kv_heads),
        size=size,
        v_size=draw(
            st.none() | (st.sampled_from([128, 256]) if formats[1] else st.integers(1, 150))
        ),
        layout=draw(st.sampled_from(["NHD", "HND", "flat"])),
        block_size=draw(st.integers(1, 70)),
        k_format=formats[0],
        v_format=formats[1],
        view=draw(views),
        causal=causal,
        window=draw(st.none() | st.integers(1, 200)) if causal else None,
        starts=draw(st.none() | exactly(count, st.integers(-1, 100))),
        softcap=draw(st.none() | st.floats(0.5, 50)),
        sinks=draw(st.none() | st.floats(-3, 3)),
        seed=draw(st.integers(0, 99)),
    )


@given(attention_calls(), dtypes)
def test_attention_matches_the_oracle(backend, call, dtype):
    call(dtype)  # Raises Mismatch.


@given(st.data(), st.integers(1, 4), st.integers(0, 40), st.none() | st.integers(1, 2**63 - 1))
def test_attention_reads_nothing_outside_its_pools_whatever_the_indices(
    backend, data, sequences, tokens, window
):
    def indices(count, usual):
        return mx.array(data.draw(exactly(count, usual | int64s)), mx.int64)

    buffer = mx.full((12, 64, 1, 8), mx.nan)
    buffer[2:10] = 1
    out = paged_attention(
        normal(tokens, 2, 8),
        buffer[2:10],
        buffer[2:10],
        indices(sequences, st.integers(-2, 450)),
        indices(sequences + 1, st.integers(-2, 42)),
        block_table=indices(sequences * 6, st.integers(-3, 11)).reshape(sequences, 6),
        kv_starts=indices(sequences, st.integers(-2, 100)),
        window_size=window,
    )
    # Sequences that overlap may leave a mix of their results.
    assert mx.isfinite(out).all()


@given(st.data(), st.permutations(range(-2, 10)), st.integers(0, 6), views, dtypes)
def test_blocks_are_copied_in_pools_of_any_shape(backend, data, blocks, pairs, view, dtype):
    shape = st.tuples(st.integers(0, 8), st.lists(st.integers(1, 9), min_size=1, max_size=3))
    shapes = [(count, *rest) for count, rest in data.draw(st.lists(shape, max_size=4))]
    CopyCall(shapes, blocks[:pairs], blocks[6 : 6 + pairs], view)(dtype)  # Raises Mismatch.


def subsets(*names):
    return st.sets(st.sampled_from(names)).map(lambda chosen: tuple(sorted(chosen)))


@st.composite
def route_calls(draw):
    groups, size = draw(st.integers(1, 5)), draw(st.integers(2, 70))
    options = {"groups": groups, "top_groups": (kept := draw(st.integers(1, groups)))}
    options["score"] = draw(st.sampled_from(["softmax", "sigmoid", "sqrt_softplus"]))
    options |= {"normalize": draw(st.booleans()), "group_top": draw(st.integers(1, 2))}
    vectors = draw(subsets("logit_bias", "bias", "expert_scale"))
    top_k = draw(st.integers(1, kept * size))
    return RouteCall(groups * size, top_k, options, vectors, view=draw(views))


@given(route_calls(), dtypes)
def test_route_matches_the_oracle(backend, call, dtype):
    call(dtype)


formats = st.sampled_from(
    ["plain", "mxfp4", "mxfp8", "nvfp4", *((n, 32) for n in (2, 3, 4, 5, 6, 8))]
)
pieces = st.integers(1, 3).map(lambda count: 32 * count)
experts_calls = st.builds(
    ExpertsCall,
    formats=st.tuples(formats, formats, formats),
    width=pieces,
    hidden=pieces,
    top_k=st.integers(1, 5),
    shared=st.one_of(st.just(0), pieces),
    has_bias=st.booleans(),
    extras=subsets("weights", "residual"),
    activation=st.sampled_from(["silu", "gelu_approx", "relu2", "swiglu_oai"]),
    indices=st.lists(st.one_of(st.integers(-1, 4), int64s), min_size=1).map(tuple),
    index_dtype=st.just(mx.int64),
    view=views,
)


@given(experts_calls, dtypes)
def test_experts_match_the_oracle_whatever_the_indices_hold(backend, call, dtype):
    call(dtype)


step_calls = st.builds(
    StepCall,
    tokens=st.integers(1, 9),
    heads=st.sampled_from([(1, 1), (1, 3), (2, 2)]),
    sizes=st.tuples(st.integers(8, 70), st.integers(8, 40)),
    taps=st.integers(1, 8),
    has_feature_gates=st.booleans(),
    has_three_arrays=st.booleans(),
    has_states=st.booleans(),
    mask=st.lists(st.integers(0, 1), max_size=5).map(tuple),
    view=views,
)


@given(step_calls, dtypes)
def test_gated_delta_step_matches_the_oracle(backend, call, dtype):
    call(dtype)
