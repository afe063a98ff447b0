"""Agreement with MLX's own ops, and between the ways of running ours."""

from fractions import Fraction

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from helpers import call_arguments, distance, normal, same_bits
from mlx_fused import Rotary, moe, rope, rope_pool_fused
from mlx_fused._backends import CPU_VARIANTS, Variant
from mlx_fused._extension import ext
from mlx_fused._tools.families.rope.calls import PoolCall
from mlx_fused._tools.families.rope.oracle import RotarySpec
from mlx_fused._tools.verify.pools import FORMATS, Pools
from probe import launches, probing


def tolerance(dtype, position):
    """mx.fast.rope rounds cos and sin to the dtype, and forms its angles in float32."""
    return 16 * mx.finfo(dtype).eps + 2e-6 * position


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize("shape", [(2, 5, 64), (2, 3, 5, 64), (2, 2, 3, 1, 64)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"dims": 64, "offset": 0},
        {"dims": 32, "offset": 1000, "scale": 0.25},
        {"dims": 64, "offset": mx.array([7, 900]), "base": 1e6},
        {"dims": 16, "offset": mx.array(40), "base": None, "freqs": mx.arange(1, 9)},
    ],
    ids=["plain", "partial and scaled", "offsets", "freqs"],
)
def test_rope_replaces_mx_fast_rope(backend, dtype, traditional, shape, options):
    x, options = normal(*shape, dtype=dtype), {"base": 1e4, "scale": 1.0} | options
    ours, stock = (op(x, traditional=traditional, **options) for op in (rope, mx.fast.rope))
    assert ours.dtype == stock.dtype
    assert distance(ours, stock) < tolerance(dtype, 1005)


class Convertible:
    def __mlx_array__(self):
        return mx.array([3, 40])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("dims", dims) for dims in (np.int16(8), np.array(8), mx.array(8))),
        *(("base", base) for base in (np.array(9.0), mx.array(9.0), mx.array([9]), Fraction(9, 2))),
        *(("scale", scale) for scale in (True, np.array(2), mx.array([[0.5]], mx.bfloat16))),
        *(("offset", np.array(3, dtype)) for dtype in (np.int8, np.uint64)),
        ("offset", np.uint8(3)),
        ("offset", np.array([3])),
        ("offset", np.array([3, 0, 40, 0])[::2]),
        ("offset", memoryview(np.array([3, 40]))),
        ("offset", Convertible()),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_rope_takes_what_mx_fast_rope_converts(device, name, value):
    x = normal(2, 2, 3, 16)
    options = {"dims": 16, "traditional": False, "base": 1e4, "scale": 1.0, "offset": 7}
    options[name] = value
    assert distance(rope(x, **options), mx.fast.rope(x, **options, stream=mx.cpu)) < 1e-4


def test_sglang_call_matches_mx_fast_rope_and_a_scatter(path, dtype):
    arguments = call_arguments(7, 128, dtype=dtype)
    sizes = {
        "head_dim": 128,
        "num_qo_heads": 4,
        "num_kv_heads": 2,
        "rope_base": arguments.pop("rope_base"),
    }
    q_rot, k_rot, k_pool, v_pool = rope_pool_fused(*arguments.values(), **sizes)

    options = {"traditional": False, "base": 1e4, "scale": 1.0, "offset": arguments["positions"]}
    for name, got in (("q", q_rot), ("k", k_rot)):
        stock = mx.fast.rope(arguments[name][:, :, None], 128, **options)[:, :, 0]
        assert distance(got, stock) < tolerance(dtype, 50)
    for pool, rows in ((k_pool, k_rot), (v_pool, arguments["v"])):
        expected = mx.zeros_like(pool)
        expected[arguments["slots"]] = rows
        assert same_bits(pool, expected)


@pytest.mark.parametrize("norms", ["", "qk"])
@pytest.mark.parametrize("size", [46, 72, 128])
@pytest.mark.parametrize("backend", ["emulator", "gpu"], indirect=True)
def test_bits_do_not_depend_on_the_path(backend, dtype, size, norms):
    call, grids = PoolCall(33, (7, 3), size, pools=Pools(blocks=9), norms=norms), set()
    expected = call(dtype)
    for variant in (Variant(split=s, heads_per_thread=h) for s in (False, True) for h in (1, 2, 4)):
        with variant.forced(), probing():
            assert all(map(np.array_equal, call(dtype), expected))
            grid = tuple(launch.threadgroups for launch in launches())
        # Without a norm, the call also checks Rotary alone, which is one more launch.
        assert len(grid) == (3 if variant.split else 1) + (not norms)
        grids.add(grid)
    assert len(grids) == 6


@pytest.mark.parametrize("traditional", [False, True])
def test_rotation_has_the_same_bits_on_every_back_end(backend, dtype, traditional):
    if backend == "gpu" and mx.metal.is_available():
        pytest.skip("Apple's GPUs are promised the error bound, but not the CPU's last bit")
    call = PoolCall(9, size=72, rotation=RotarySpec(64, traditional=traditional, mscale=1.1))
    got = call(dtype)
    ext.set_backend(False, None, "")  # Takes the emulator out, if it is in.
    for variant in CPU_VARIANTS:
        with mx.stream(mx.cpu), variant.forced():
            assert all(map(np.array_equal, call(dtype), got))


def test_bits_do_not_depend_on_the_batch(backend, dtype):
    tokens, gain = 700, normal(128, dtype=dtype)
    whole = call_arguments(tokens, 128, dtype=dtype, q_norm=gain)
    per_token = ("q", "k", "v", "positions", "slots")
    experts, weights = normal(tokens, 3, 520, dtype=dtype), normal(tokens, 3)

    def run(rows):
        rotated = rope_pool_fused(**whole | {name: whole[name][rows] for name in per_token})[:2]
        sums = moe.weighted_sum_rms_norm(
            experts[rows], weights[rows], experts[rows, 0], experts[0, 0], 1e-6
        )
        return *rotated, *sums, moe.silu_mul(experts[rows, 0], experts[rows, 1])

    together = run(slice(None))
    for rows in (slice(0, 1), slice(333, 338), slice(699, 700)):
        assert all(same_bits(a, b[rows]) for a, b in zip(run(rows), together, strict=True))


def test_every_member_of_the_family_rotates_to_the_same_bits(backend, dtype):
    x = normal(5, 3, 64, dtype=dtype)
    alone = rope(x.swapaxes(0, 1)[None], 64, traditional=False, base=1e4, scale=1.0, offset=10**6)
    assert same_bits(alone[0].swapaxes(0, 1), Rotary(64, base=1e4)(x, mx.arange(5) + 10**6))


@pytest.mark.parametrize(("bits", "group_size"), FORMATS)
@pytest.mark.usefixtures("quantized_matmul")
def test_quantized_pools_are_what_mlx_makes_and_reads(backend, dtype, bits, group_size):
    format = {"bits": bits, "group_size": group_size}
    arguments = call_arguments(64, 128, dtype=dtype) | {"slots": mx.arange(64)}
    for name in ("k_pool", "v_pool"):
        arguments[name] = mx.quantize(mx.zeros((64, 2, 128), dtype), **format)
    q, k, k_pool, v_pool = rope_pool_fused(**arguments)
    assert all(map(same_bits, v_pool, mx.quantize(arguments["v"], **format, stream=mx.cpu)))
    assert all(map(same_bits, k_pool, mx.quantize(k, **format, stream=mx.cpu)))

    keys = mx.dequantize(*k_pool, **format)
    assert distance(keys, k) < 8 / (2**bits - 1) + 0.05
    scores = mx.quantized_matmul(q[:, 0], *(part[:, 0] for part in k_pool), **format)
    exact = q[:, 0].astype(mx.float32) @ keys[:, 0].astype(mx.float32).T
    assert distance(scores, exact) < 0.1 + 400 * mx.finfo(dtype).eps


finite = st.floats(-(2.0**15), 2.0**15, width=32, allow_subnormal=False)


@given(st.lists(finite, min_size=1, max_size=3), st.sampled_from([4, 8]))
@example([-1.5], 8)
@example([-1.5, 1.5], 4)
@example([-0.0], 4)
@example([-3e-8], 8)
def test_group_of_few_distinct_values_gets_the_triple_of_mx_quantize(backend, dtype, values, bits):
    x, at = mx.array(np.resize(np.float32(values), (1, 1, 32))).astype(dtype), mx.array([0])
    pools = [mx.quantize(mx.zeros_like(x), 32, bits) for _ in "kv"]
    triple = rope_pool_fused(x, x, x, at, at, *pools, rotary=Rotary(0))[3]
    assert all(map(same_bits, triple, mx.quantize(x, 32, bits, stream=mx.cpu)))


@pytest.mark.parametrize("narrow", [mx.float16, mx.bfloat16], ids=["float16", "bfloat16"])
def test_every_16_bit_value_is_widened_and_rounded_as_mlx_does(path, narrow):
    x = mx.arange(1 << 16).astype(mx.uint16).view(narrow)[None]
    for factor in (1.0, 1.00048828125, 1.00390625, 0.3, 7.7):
        got = moe.weighted_sum(x, mx.array([factor]))
        with mx.stream(mx.cpu):
            exact = x[0].astype(mx.float32) * factor
            subnormal = (mx.abs(exact) < 2.0**-126) | (mx.abs(x[0].astype(mx.float32)) < 2.0**-126)
            agree = (got == exact.astype(narrow)) | (mx.isnan(got) & mx.isnan(exact))
            assert (agree | subnormal).all()
