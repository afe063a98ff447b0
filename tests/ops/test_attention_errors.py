"""paged_attention and copy_blocks refuse bad input with the argument, the rule and the value."""

import math

import mlx.core as mx
import pytest

from helpers import huge, refused
from mlx_fused import copy_blocks, paged_attention

zeros, array = mx.zeros, mx.array
POOL = zeros((6, 4, 2, 64))

ATTENTION = {
    "q": zeros((3, 4, 64)),
    "k_pool": POOL,
    "v_pool": POOL,
    "kv_lens": array([7, 2]),
    "cu_seqlens": array([0, 2, 3]),
    "block_table": array([[1, 2], [5, -1]]),
}
COPY = {"pools": [POOL, zeros((5, 8))], "sources": array([0, 1]), "targets": array([2, 3])}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, [1, 2]) for name in (*ATTENTION, "qv", "sinks", "kv_starts")),
        ("kv_lens", None),
        ("scale", array(1.0)),
        ("causal", 1),
        ("window_size", 2.5),
        ("softcap", "3"),
        ("layout", None),
        ("v_bits", 8.0),
        ("v_group_size", "64"),
        ("return_lse", "yes"),
        ("stream", "gpu"),
    ],
)
def test_wrong_type_is_named(name, value):
    refused(paged_attention, ATTENTION | {name: value}, TypeError, f"{name} must be")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros((3, 256))}, r"q must have shape \[tokens, heads, head size\]"),
        ({"q": zeros((3, 4, 64), mx.int32)}, "q must be float32, .* int32"),
        ({"q": zeros((3, 3, 64))}, r"q must have a multiple of the 2 heads .* \(3,3,64\)"),
        ({"q": zeros((3, 4, 32))}, r"k_pool must have shape \(6,4,2,32\)"),
        ({"q": zeros((3, 4, 0))}, "q must have a head size from 1 to 576, but got 0"),
        ({"q": zeros((3, 4, 640))}, "q must have a head size from 1 to 576, but got 640"),
        ({"q": zeros((3, 1026, 64))}, "q must have at most 1024 heads"),
        ({"q": huge(2**27, 4, 64)}, "q must have at most 2.33 elements"),
        ({"k_pool": zeros((6, 64))}, "k_pool must have shape .slots"),
        ({"k_pool": zeros((6, 4, 0, 64))}, "multiple of the 0 heads"),
        ({"k_pool": POOL.astype(mx.float16)}, "k_pool must be float32, as q is"),
        ({"k_pool": mx.quantize(POOL, bits=2)}, "k_pool must be the triple .* 2 bits"),
        ({"v_pool": mx.quantize(POOL, bits=3)}, "v_pool must be the triple"),
        ({"v_pool": mx.quantize(POOL)[:2]}, "v_pool must be .* but got 2 arrays"),
        ({"v_bits": 8}, "v_bits must be None unless v_pool is quantized, but got 8"),
        ({"v_group_size": 64}, "v_group_size must be None unless v_pool is quantized"),
        ({"v_pool": mx.quantize(POOL), "v_bits": 0}, "v_bits must be None, 4 or 8, but got 0"),
        ({"v_pool": mx.quantize(POOL), "v_group_size": 16}, "v_group_size must be None, 32, 64"),
        ({"v_pool": mx.quantize(POOL), "v_group_size": 128}, "v_pool must be the triple .* 2 bits"),
        (
            {"v_pool": mx.quantize(POOL), "v_bits": 8, "v_group_size": 64},
            "v_bits and v_group_size must fit the shapes of v_pool, .* but got 8 and 64",
        ),
        ({"v_pool": POOL[:5]}, r"v_pool must have shape \(6,4,2,64\)"),
        ({"v_pool": zeros((6, 4, 2, 577))}, "v_pool must have a head size from 1 to 576"),
        ({"v_pool": mx.quantize(zeros((6, 4, 2, 4096)), bits=8)}, "v_pool must have a head size"),
        ({"kv_lens": array([7.0, 2.0])}, "kv_lens must be int32, uint32 or int64"),
        ({"kv_lens": array(7)}, r"kv_lens must have shape \[sequences\]"),
        (
            {"cu_seqlens": array([0, 3])},
            "cu_seqlens must have one element more than the 2 of kv_lens",
        ),
        ({"cu_seqlens": None}, "Without cu_seqlens, q must have one token for each of the 2"),
        ({"block_table": array([1, 2])}, "block_table must have shape"),
        ({"block_table": None, "k_pool": POOL[0], "v_pool": POOL[0]}, "block_table must list"),
        ({"kv_starts": array([0])}, r"kv_starts must have shape \(2\)"),
        ({"kv_starts": array([0, 0], mx.int16)}, "kv_starts must be int32"),
        ({"qv": zeros((3, 256))}, r"qv must have shape \[tokens, heads, head size of v_pool\]"),
        ({"qv": zeros((3, 2, 64))}, r"qv must have shape \(3,4,64\), as the output has"),
        ({"qv": zeros((3, 4, 64), mx.float16)}, "qv must be float32, as q is"),
        ({"sinks": zeros(2)}, r"sinks must have shape \(4\)"),
        ({"sinks": zeros(4, mx.float16)}, "sinks must be float32 or the dtype of q"),
        ({"scale": math.nan}, "scale must be finite"),
        ({"softcap": 0}, "softcap must be None, or positive.* but got 0"),
        ({"softcap": math.inf}, "softcap must be None, or positive"),
        ({"window_size": 0}, "window_size must be None or at least 1, but got 0"),
        ({"window_size": 4, "causal": False}, "window_size needs causal=True"),
        ({"layout": "nhd"}, "layout must be 'NHD' or 'HND'"),
        (
            {"kv_lens": zeros(2**15 + 1, mx.int32), "cu_seqlens": None, "block_table": None},
            "kv_lens must have at most 2.15 sequences",
        ),
    ],
)
def test_wrong_value_is_named(changes, message):
    refused(paged_attention, ATTENTION | changes, ValueError, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seqlens": array([0, 2, 1])}, "cu_seqlens must not fall.* sequence 1"),
        ({"cu_seqlens": array([0, 2, 4])}, "between 0 and the 3 tokens of q.* sequence 1"),
        ({"kv_lens": array([7, -2])}, "kv_lens must not be negative, but sequence 1 has -2"),
        ({"kv_lens": array([9, 2])}, "at most the 8 keys that block_table .* sequence 0 has 9"),
        ({"kv_lens": array([7, 5])}, "key 4 of sequence 1 has block -1"),
        ({"block_table": array([[1, 6], [5, 0]])}, "6 blocks, but key 4 of sequence 0 has block 6"),
        (
            {"block_table": array([[1, 2], [2**32 + 2, 0]], mx.int64)},
            "sequence 1 has block 4294967298",
        ),
        ({"block_table": array([[-1, 2], [5, 0]]), "window_size": 3}, "key 3 of sequence 0"),
        ({"block_table": None}, "at most the 4 keys that k_pool has room for"),
    ],
)
def test_validate_names_the_sequence(changes, message):
    refused(paged_attention, ATTENTION | changes | {"validate": True}, ValueError, message)
    assert mx.isfinite(paged_attention(**ATTENTION | changes)).all()


@pytest.mark.parametrize(
    "changes",
    [{"window_size": 2}, {"kv_starts": array([4, 0])}, {"cu_seqlens": array([0, 0, 3])}],
)
def test_validate_lets_unseen_keys_go_without_a_block(changes):
    arguments = ATTENTION | changes | {"block_table": array([[-1, 2], [5, -1]])}
    assert paged_attention(**arguments, validate=True).shape == (3, 4, 64)


def test_validate_is_refused_inside_compile():
    with pytest.raises(ValueError, match="validate=True evaluates the index arrays"):
        mx.compile(lambda q: paged_attention(**ATTENTION | {"q": q}, validate=True))(ATTENTION["q"])


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"pools": POOL}, TypeError, "pools must be a list of pools"),
        ({"pools": [POOL, None]}, TypeError, r"pools\[1\] must be an mx.array or"),
        ({"sources": [0, 1]}, TypeError, "sources must be an mx.array"),
        ({"pools": [[POOL, POOL]]}, ValueError, r"pools\[0\] must be .* but got 2 arrays"),
        (
            {"pools": [(POOL, POOL[:2], POOL)]},
            ValueError,
            r"pools\[0\]\[1\] must have the 6 blocks",
        ),
        ({"pools": [array(1)]}, ValueError, r"pools\[0\] must have from 1 to 5 dimensions"),
        ({"pools": [huge(1, 2**15, 2**15)]}, ValueError, "blocks of at most 1 GiB"),
        ({"pools": [POOL] * 2049}, ValueError, "at most 2048 arrays, but got 2049"),
        ({"sources": array([0.0, 1.0])}, ValueError, "sources must be int32"),
        ({"sources": array([[0, 1]])}, ValueError, r"sources must have shape \[pairs\]"),
        ({"targets": array([2])}, ValueError, r"targets must have shape \(2\)"),
        ({"targets": array([2, 5])}, ValueError, r"5 blocks of pools\[1\], but targets\[1\] is 5"),
        ({"sources": array([9, 1])}, ValueError, r"but sources\[0\] is 9"),
        ({"targets": array([2, 2])}, ValueError, r"not be repeated, but targets\[1\] is 2"),
        ({"targets": array([1, 2])}, ValueError, r"targets\[0\] is 1, as sources\[1\] is"),
    ],
)
def test_wrong_copy_is_named(changes, kind, message):
    refused(copy_blocks, COPY | changes | {"validate": True}, kind, message)


def test_validate_takes_a_negative_index_for_padding():
    pairs = {"sources": array([0, -1, 2, -1]), "targets": array([2, 2, -1, -1])}
    assert len(copy_blocks(**COPY | pairs, validate=True)) == 2
