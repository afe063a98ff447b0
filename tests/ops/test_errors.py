"""Bad input is refused at the call, with the op, the argument, the rule and the value."""

import math

import mlx.core as mx
import numpy as np
import pytest

from helpers import call_arguments, huge, normal, refused
from mlx_fused import Rotary, append_kv, locate_tokens, moe, rope, rope_pool_fused
from versions import skip_old_mlx

zeros = mx.zeros
POOL = zeros((16, 2, 64))
FORMATS = "affine mode, with 4 or 8 bits and groups of 32, 64 or 128"


@pytest.mark.parametrize("name", ["q", "k", "v", "positions", "slots", "k_pool", "v_pool"])
@pytest.mark.parametrize(
    "value", [None, [1, 2, 3], np.zeros(3), 1.5], ids=lambda v: type(v).__name__
)
def test_anything_but_an_array_is_a_type_error(name, value):
    arguments = call_arguments() | {name: value}
    refused(rope_pool_fused, arguments, TypeError, f"{name} must be an mx.array.*but got")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_dim": 64.0}, "head_dim must be an int, but got float"),
        ({"num_kv_heads": mx.array(2)}, "num_kv_heads must be an int"),
        ({"rope_base": "1e4"}, "rope_base must be a number, but got str"),
        ({"rope_base": True}, "rope_base must be a number, but got bool"),
        ({"rope_base": None, "rotary": 1e4}, "rotary must be a Rotary, but got float"),
        ({"q_norm": np.ones(64)}, "q_norm must be an mx.array, but got .*ndarray"),
        ({"norm_eps": None}, "norm_eps must be a number"),
        ({"layout": None}, "layout must be a str"),
        ({"stream": "gpu"}, "stream must be an mx.Stream"),
    ],
)
def test_option_of_a_wrong_type(changes, message):
    refused(rope_pool_fused, call_arguments() | changes, TypeError, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"q": zeros((3, 256))},
            r"q must have shape \[tokens, heads, head size\], but got \(3,256\)",
        ),
        ({"q": zeros(())}, "q must have shape"),
        (
            {"q": zeros((3, 4, 64), mx.int32)},
            "q must be float32, float16 or bfloat16, but got int32",
        ),
        ({"k": zeros((4, 2, 64))}, r"k must have shape \(3,2,64\).*but got \(4,2,64\)"),
        ({"k": zeros((3, 2, 32))}, r"k must have shape \(3,2,64\)"),
        ({"v": zeros((3, 1, 64))}, r"v must have shape \(3,2,64\)"),
        ({"k": zeros((3, 2, 64), mx.float16)}, "k must be float32, as q is, but got float16"),
        ({"v_pool": POOL.astype(mx.bfloat16)}, "v_pool must be float32, as q is, but got bfloat16"),
        ({"positions": zeros(3)}, "positions must be int32, uint32 or int64, but got float32"),
        ({"slots": zeros(3, mx.int16)}, "slots must be int32, uint32 or int64, but got int16"),
        ({"positions": mx.arange(6).reshape(2, 3)}, r"positions must have shape \(3\)"),
        (
            {"slots": mx.arange(2)},
            r"slots must have shape \(3\), one for each token, but got \(2\)",
        ),
        ({"slots": mx.arange(4)}, r"slots must have shape \(3\)"),
        (
            {"v_pool": zeros((17, 2, 64))},
            r"v_pool must have shape \(16,2,64\).*but got \(17,2,64\)",
        ),
        ({"v_pool": zeros((4, 4, 2, 64))}, r"v_pool must have shape \(16,2,64\)"),
        ({"k_pool": zeros((16, 3, 64))}, r"k_pool must have shape \(16,2,64\)"),
        ({"k_pool": zeros((16, 128))}, r"k_pool must have shape \[slots, heads, head size\] or"),
        ({"layout": "HND"}, r"k_pool must have shape \[blocks, heads, block_size"),
        ({"layout": "nhd"}, "layout must be 'NHD' or 'HND', but got 'nhd'"),
        ({"k_pool": huge(2**16, 2**15, 2, 64)}, r"k_pool must have fewer than 2\^31 slots"),
        ({"q": huge(3, 2**27, 64)}, r"q must have at most 2\^33 elements"),
        ({"head_dim": 32}, "head_dim must be 64, as in the shape of q, but got 32"),
        ({"num_qo_heads": 2}, "num_qo_heads must be 4"),
        ({"num_kv_heads": 4}, "num_kv_heads must be 2"),
        ({"head_dim": 2**70}, "head_dim must fit in 64 bits"),
        ({"rope_base": None}, "Exactly one of rope_base and rotary must be given, but got neither"),
        ({"rotary": Rotary(0)}, "but got both"),
        *(({"rope_base": b}, "rope_base must be positive") for b in (0, -1, math.nan, math.inf)),
        ({"size": 47}, "head size must be even.*but got 47"),
        ({"rope_base": None, "rotary": Rotary(66, base=2)}, r"head size of q \(64\).*dims 66"),
        ({"rope_base": None, "rotary": Rotary(8, base=2, start=57)}, "start 57 and dims 8"),
        ({"rope_base": None, "rotary": Rotary(4, base=2, axes=[0, 2])}, r"positions .* \(3,3\)"),
        ({"q_norm": zeros(32)}, r"q_norm must have shape \(64\)"),
        ({"k_norm": zeros(64, mx.float16)}, "k_norm must be float32 or the dtype of q"),
        ({"size": 1026, "k_norm": zeros(1026)}, "k_norm needs a head size of at most 1024"),
        *(({"norm_eps": eps}, "norm_eps must be finite") for eps in (-1, math.nan, 1e300)),
        *(({"k_pool": mx.quantize(POOL, 64, bits)}, FORMATS) for bits in (2, 3, 5, 6)),
        ({"v_pool": mx.quantize(POOL, mode="mxfp4")}, FORMATS),
        ({"k_pool": (POOL, POOL, POOL)}, FORMATS),
        ({"k_pool": (zeros((16, 2, 8), mx.uint32), *[zeros((16, 2, 4))] * 2)}, "groups of 16"),
        (
            {"k_pool": (*mx.quantize(POOL)[:2], zeros((15, 2, 1)))},
            "k_pool's biases must have shape",
        ),
        ({"k_pool": mx.quantize(POOL.astype(mx.float16))}, "k_pool's scales must be float32"),
    ],
)
def test_wrong_shape_dtype_or_value(changes, message):
    arguments = call_arguments(size=changes.get("size", 64)) | changes
    arguments.pop("size", None)
    refused(rope_pool_fused, arguments, ValueError, message)


def test_numpy_scalars_are_numbers():
    arguments = call_arguments(rope_base=np.float32(1e4), head_dim=np.int64(64))
    assert mx.array_equal(rope_pool_fused(**arguments)[0], rope_pool_fused(**call_arguments())[0])


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        (mx.array([2, 16, 3]), "pool's size of 16, but token 1 has slot 16"),
        (mx.array([2, 3, 2**31 - 1]), "token 2 has slot 2147483647"),
        (mx.array([2**32 + 2, 0, 1], mx.int64), "token 0 has slot 4294967298"),
        (mx.array([5, -1, 5]), "not be repeated, but token 2 has slot 5, as token 0 has"),
    ],
)
def test_validate_names_the_token_and_writes_nothing(slots, message):
    arguments = call_arguments(validate=True) | {"slots": slots}
    refused(rope_pool_fused, arguments, ValueError, message)
    assert not arguments["v_pool"].any()


def test_validate_accepts_repeated_negative_slots():
    arguments = call_arguments(validate=True) | {"slots": mx.array([-1, 15, -1])}
    assert mx.array_equal(rope_pool_fused(**arguments)[3][15], arguments["v"][1])


def test_validate_names_a_position_outside_the_table():
    rotary = Rotary.from_tables(mx.ones((10, 4)), zeros((10, 4)))
    arguments = call_arguments(rope_base=None, rotary=rotary, validate=True)
    refused(rope_pool_fused, arguments, ValueError, "10 rows, but token 2 has position 15")


def append_arguments():
    return {
        "k": normal(5, 2, 8),
        "v": normal(5, 2, 8),
        "k_cache": zeros((4, 4, 2, 8)),
        "v_cache": zeros((4, 4, 2, 8)),
        "seqlens": mx.array([1, 0]),
        "cu_seqlens": mx.array([0, 2, 5]),
        "validate": True,
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k_cache": zeros((16, 2, 8))}, r"k_cache must have shape \[blocks, block_size"),
        ({"seqlens": mx.array([[1, 0]])}, r"seqlens must have shape \[sequences\]"),
        ({"cu_seqlens": mx.array([0, 5])}, "cu_seqlens must have one element more than the 2"),
        ({"cu_seqlens": zeros(3)}, "cu_seqlens must be int32"),
        ({"block_table": mx.array([[0], [1], [2]])}, r"block_table must have shape.*\(3,1\)"),
        ({"seqlens": zeros(5, mx.int32), "cu_seqlens": mx.arange(6)}, "a block for each of the 5"),
        ({"rotary": Rotary(4, base=2, axes=[0, 1])}, "one position for each token"),
        ({"cu_seqlens": mx.array([0, 4, 3])}, r"must not fall, but cu_seqlens\[2\] is 3, after 4"),
        ({"cu_seqlens": mx.array([0, 2, 6])}, r"the 5 tokens of k, but cu_seqlens\[2\] is 6"),
        (
            {"seqlens": mx.array([1, 2])},
            "k_cache has room for 4 .*token 4, at position 4 of sequence 1",
        ),
        ({"seqlens": mx.array([-1, 0])}, "token 0, at position -1"),
        (
            {"seqlens": mx.array([3, 0]), "block_table": mx.array([[0], [1]])},
            "block_table has room",
        ),
        ({"block_table": mx.array([[0], [4]])}, "cache's 4 blocks, but token 2.*has block 4"),
        ({"block_table": mx.array([[-1], [1]])}, "token 0.*has block -1"),
        ({"block_table": mx.array([[1], [1]])}, "token 3 has slot 5, as token 0 has"),
        ({"rotary": Rotary.from_tables(zeros((2, 4)), zeros((2, 4)))}, "token 1 has position 2"),
    ],
)
def test_append_kv_explains(changes, message):
    refused(append_kv, append_arguments() | changes, ValueError, message)


def test_append_kv_validates_a_good_batch_with_padding():
    arguments = append_arguments() | {"cu_seqlens": mx.array([0, 2, 4])}
    assert mx.array_equal(append_kv(**arguments)[1][1, :2], arguments["v"][2:4])


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"num_tokens": -1}, ValueError, "num_tokens must be from 0"),
        ({"num_tokens": mx.array(3)}, TypeError, "num_tokens must be an int"),
        ({"block_size": 0}, ValueError, "block_size must be from 1"),
        ({"seqlens": [0]}, TypeError, "seqlens must be an mx.array"),
        ({"block_table": mx.arange(3)}, ValueError, "block_table must have shape"),
    ],
)
def test_locate_tokens_explains(changes, kind, message):
    good = {
        "seqlens": mx.array([0]),
        "cu_seqlens": mx.array([0, 3]),
        "num_tokens": 3,
        "block_size": 4,
    }
    refused(locate_tokens, good | changes, kind, message)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"a": zeros((3, 8))}, ValueError, "a must have at least 3 dimensions"),
        ({"a": zeros((2, 3, 8), mx.int32)}, ValueError, "a must be float32"),
        ({"a": np.zeros((2, 3, 8))}, TypeError, "a must be an mx.array"),
        *(({"dims": dims}, ValueError, "dims must be even, positive") for dims in (0, -2, 7)),
        ({"dims": 10}, ValueError, r"head size of a \(8\)"),
        *(({"base": b}, ValueError, "base must be positive") for b in (0, -1, math.nan, math.inf)),
        ({"base": None}, ValueError, "Exactly one of base and freqs"),
        ({"freqs": mx.ones(4)}, ValueError, "but got both"),
        ({"base": None, "freqs": mx.ones(3)}, ValueError, r"freqs must have shape \(4\)"),
        ({"scale": math.inf}, ValueError, "scale must be finite"),
        ({"scale": "1"}, TypeError, "scale must be a number, but got str"),
        ({"scale": mx.ones(2)}, TypeError, "scale must be a number, but got .*array"),
        pytest.param(
            {"dims": mx.array(8.0)},
            TypeError,
            "dims must be an int",
            marks=skip_old_mlx("may take this in mx.fast.rope, and then rope does too"),
        ),
        ({"offset": np.array(1.5)}, ValueError, "offset must be an integer"),
        ({"offset": 1.5}, TypeError, "offset must be an int or an mx.array, but got float"),
        ({"offset": mx.array(1.5)}, ValueError, "offset must be an integer"),
        ({"offset": mx.arange(3)}, ValueError, r"offset must be a scalar or have shape \(2\)"),
        ({"offset": mx.array([[1]])}, ValueError, "offset must be a scalar"),
        ({"traditional": "no"}, TypeError, "traditional must be a bool"),
    ],
)
def test_rope_explains(changes, kind, message):
    good = {
        "a": zeros((2, 3, 8)),
        "dims": 8,
        "traditional": False,
        "base": 2,
        "scale": 1,
        "offset": 0,
    }
    refused(rope, good | changes, kind, message)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"experts": zeros(8)}, ValueError, r"experts must have shape \[..., experts, width\]"),
        ({"experts": zeros((3, 2, 8), mx.int32)}, ValueError, "experts must be float32"),
        ({"experts": zeros((1,) * 9)}, ValueError, "at most 8 dimensions"),
        ({"experts": huge(3, 2, 2**30 + 1)}, ValueError, r"a width of at most 2\^30"),
        ({"weights": zeros((3, 3))}, ValueError, r"weights must have shape \(3,2\)"),
        ({"weights": zeros((1, 2))}, ValueError, r"weights must have shape \(3,2\)"),
        ({"weights": zeros((3, 2), mx.float16)}, ValueError, "weights must be float32 or"),
        ({"residual": zeros((3, 7))}, ValueError, r"residual must have shape \(3,8\)"),
        ({"residual": zeros((3, 8), mx.float16)}, ValueError, "residual must be float32"),
        ({"residual": None}, TypeError, "residual must be an mx.array"),
        ({"norm_weight": zeros(7)}, ValueError, r"norm_weight must have shape \(8\)"),
        ({"eps": -1}, ValueError, "eps must be finite and not negative"),
    ],
)
def test_weighted_sum_rms_norm_explains(changes, kind, message):
    good = {"experts": zeros((3, 2, 8)), "weights": zeros((3, 2)), "residual": zeros((3, 8))}
    arguments = good | {"norm_weight": zeros(8), "eps": 1e-6} | changes
    refused(moe.weighted_sum_rms_norm, arguments, kind, message)


@pytest.mark.parametrize(
    ("gate", "up", "message"),
    [
        (zeros((2, 4)), zeros((1, 4)), r"up must have shape \(2,4\)"),
        (zeros(4), zeros(4, mx.float16), "up must be float32, as gate is"),
        (huge(2**16, 2**17), huge(2**16, 2**17), r"at most 2\^32 elements"),
    ],
)
def test_silu_mul_explains(gate, up, message):
    refused(moe.silu_mul, {"gate": gate, "up": up}, ValueError, message)
