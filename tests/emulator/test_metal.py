"""The plan and the Metal back end, as the emulator sees them."""

import math

import mlx.core as mx
import pytest

from emulator import Emulator
from emulator.build import sanitizer_environment
from emulator.translate import translate
from helpers import call_arguments, normal, same_bits
from mlx_fused import (
    Rotary,
    add_rms_norm,
    append_kv,
    copy_blocks,
    moe,
    paged_attention,
    register_library,
    rope_pool_fused,
)
from mlx_fused._backends import Variant
from mlx_fused._tools.families.attention.calls import AttentionCall
from mlx_fused._tools.verify.cases import CASES
from toolchain import ROOT, python

# As in kernels/rope/args.h.
OPTIONS = "access norm quantize traditional locator angles heads_per_thread only_part"
BY_ELEMENT, BY_HALF, WHOLE = range(3)
POSITIONS, SLOTS, ANGLES, Q, K, V = 0, 1, 6, 7, 8, 9
K_POOL, V_POOL, Q_OUT, K_OUT, ORDERING = 16, 19, 24, 25, 30


def dispatches(emulator, outputs):
    emulator.dispatches()
    mx.eval(outputs)
    names = [*OPTIONS.split(), "bound"]
    return [d | dict(zip(names, d["constants"], strict=True)) for d in emulator.dispatches()]


def test_fused_path_is_one_dispatch_with_no_idle_thread(emulated):
    arguments = call_arguments(64, 128, dtype=mx.bfloat16)
    (only,) = dispatches(emulated, rope_pool_fused(**arguments))
    assert only["kernel"] == "rope_bfloat16"
    assert only["outputs"] == [K_POOL, V_POOL, Q_OUT, K_OUT]
    elements = sum(arguments[name].size for name in "qkv")
    assert (
        math.prod(only["threadgroups"] + only["threads"]) * 16 * only["heads_per_thread"]
        == elements
    )


def test_split_path_is_three_dispatches_that_share_no_output(emulated):
    with Variant(split=True).forced():
        split = dispatches(emulated, rope_pool_fused(**call_arguments()))
    assert [(d["only_part"], d["outputs"]) for d in split] == [
        (0, [Q_OUT]),
        (1, [K_POOL, K_OUT]),
        (2, [V_POOL]),
    ]


def test_launch_binds_only_the_buffers_that_it_uses(emulated):
    arguments = call_arguments()
    (fused,) = dispatches(emulated, rope_pool_fused(**arguments))
    assert fused["inputs"] == [POSITIONS, SLOTS, ANGLES, Q, K, V]
    (alone,) = dispatches(emulated, Rotary(64, base=1e4)(arguments["q"], arguments["positions"]))
    assert (alone["inputs"], alone["outputs"]) == ([POSITIONS, ANGLES, Q], [Q_OUT])


def test_launch_has_threadgroup_memory_only_if_its_lanes_share_something(emulated):
    x, pool = normal(3, 2, 64), mx.quantize(mx.zeros((16, 2, 64)))

    def used(outputs):
        return [d["threadgroup_bytes"] for d in dispatches(emulated, outputs)]

    assert used(rope_pool_fused(**call_arguments())) == [0]
    assert used(moe.weighted_sum(x, x[..., 0])) == [0]
    assert used(moe.weighted_sum_rms_norm(x, x[..., 0], x[:, 0], x[0, 0], 1e-6)) == [16]
    with Variant(split=True).forced():
        both = rope_pool_fused(**call_arguments(k_norm=x[0, 0], v_pool=pool))
        assert used(both) == [0, 128 * 8, 128 * 40]


def test_pipeline_is_looked_up_by_name_only_once(emulated):
    with emulated.installed(emulated.load()):
        calls = [rope_pool_fused(**call_arguments(tokens)) for tokens in (1, 2, 3)]
        assert [d["lookups"] for d in dispatches(emulated, calls)] == [1, 1, 1]


@pytest.mark.parametrize("split", [False, True], ids=["fused", "split"])
@pytest.mark.parametrize("joint", [False, True], ids=["two pools", "one joint cache"])
def test_large_pools_cause_no_commit(emulated, joint, split):
    # MLX counts elements, and commits after 40 million of them at the least.
    slots = 45 << 20 >> 7
    arguments = call_arguments(dtype=mx.float16)
    cache = mx.zeros((2, slots, 2, 64), mx.float16) if joint else None
    pools = [None] * 2 if joint else [mx.zeros((slots, 2, 64), mx.float16) for _ in "kv"]
    for _ in range(2):
        pools = list(cache) if joint else pools
        pools = rope_pool_fused(**arguments | {"k_pool": pools[0], "v_pool": pools[1]})[2:]
        cache = mx.depends(cache, list(pools)) if joint else None
    with Variant(split=split).forced():
        assert {d["commits"] for d in dispatches(emulated, pools)} == {0}


def test_large_input_does_cause_a_commit(emulated):
    large = mx.zeros((45 << 20,), mx.float16)
    ends = large[:: large.size - 1]
    assert [d["commits"] for d in dispatches(emulated, moe.silu_mul(ends, ends))] == [1]


@pytest.mark.parametrize(
    ("size", "first", "access"),
    [
        (128, 0, WHOLE),
        (96, 8, WHOLE),
        (72, 0, BY_HALF),
        (128, 4, BY_HALF),
        (46, 0, BY_ELEMENT),
        (128, 1, BY_ELEMENT),
    ],
)
def test_access_is_the_widest_that_sizes_and_addresses_allow(emulated, size, first, access):
    q = normal(first + 3 * 4 * size, dtype=mx.float16)[first:].reshape(3, 4, size)
    (only,) = dispatches(
        emulated, rope_pool_fused(**call_arguments(3, size, dtype=mx.float16, q=q))
    )
    assert only["access"] == access


@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (64, 2), (256, 4)])
def test_threads_take_more_heads_in_larger_calls(emulated, tokens, heads):
    (only,) = dispatches(emulated, rope_pool_fused(**call_arguments(tokens, 128)))
    assert only["heads_per_thread"] == heads


@pytest.mark.parametrize(
    ("architecture", "spans", "heads"),
    [("applegpu_g13g", 32, 4), ("applegpu_g15s", 64, 2), ("applegpu_g14d", 128, 1)],
)
def test_plans_give_a_larger_gpu_more_threadgroups(
    emulated, monkeypatch, architecture, spans, heads
):
    monkeypatch.setenv("MLX_METAL_GPU_ARCH", architecture)
    (rope,) = dispatches(emulated, rope_pool_fused(**call_arguments(128, 128)))
    assert rope["heads_per_thread"] == heads
    assert workers_for_a_long_sequence(emulated) == spans


@pytest.mark.parametrize(("cores", "spans"), [(8, 8), (16, 16), (64, 32)])
def test_short_sequence_fills_a_larger_gpu_too(emulated, cores, spans):
    with Variant(cores=cores).forced():
        first, _ = attention_dispatches(emulated, AttentionCall((4096,), size=72))
    assert first["threadgroups"][0] == 2 * spans


@pytest.mark.parametrize(
    ("choice", "workers"), [({"cores": 40}, 64), ({"most_spans": 20}, 20), ({"most_workers": 3}, 3)]
)
def test_choices_of_the_plan_can_be_forced(emulated, choice, workers):
    with Variant(**choice).forced():
        assert workers_for_a_long_sequence(emulated) == workers


def workers_for_a_long_sequence(emulator):
    """For each of 2 KV heads. They go by the width of the table."""
    call = AttentionCall((9,), heads=(2, 2), size=72, width=5000)
    return attention_dispatches(emulator, call)[0]["threadgroups"][0] // 2


def test_norm_and_quantization_stay_one_launch_and_are_compiled_out_when_unused(emulated):
    pool = mx.quantize(mx.zeros((16, 2, 64)))
    (plain,) = dispatches(emulated, rope_pool_fused(**call_arguments()))
    (both,) = dispatches(
        emulated, rope_pool_fused(**call_arguments(k_norm=normal(64), v_pool=pool))
    )
    assert [(d["norm"], d["quantize"]) for d in (plain, both)] == [(0, 0), (1, 1)]


def test_every_other_op_is_one_launch(emulated):
    x, caches = normal(3, 2, 8), (mx.zeros((2, 4, 2, 8)), mx.zeros((2, 4, 2, 8)))
    for outputs in (
        append_kv(x, x, *caches, mx.array([0, 1]), mx.array([0, 2, 3])),
        moe.silu_mul(x, x),
        moe.weighted_sum_rms_norm(x, x[..., 0], x[:, 0], x[0, 0], 1e-6),
        add_rms_norm(x, x, x[0, 0], 1e-6),
        moe.route(x, 2, groups=2, top_groups=1),
    ):
        assert len(dispatches(emulated, outputs)) == 1


def test_experts_are_two_launches_that_end_no_command_buffer_however_large_they_are(emulated):
    x, weight = normal(1, 64), mx.zeros((12_000, 64, 64), mx.float32)
    mx.eval(x, weight, indices := mx.array([[0, 11_999]]))
    emulated.start_afresh()
    both = dispatches(emulated, moe.experts(x, indices, None, weight, weight, weight))
    assert [one["commits"] for one in both] == [0, 0]


def test_readers_named_by_depends_are_bound_so_that_metal_waits_for_them(emulated):
    arguments = call_arguments()
    arguments["k_pool"] = mx.depends(arguments["k_pool"], [arguments["k_pool"].sum()])
    (only,) = dispatches(emulated, rope_pool_fused(**arguments))
    assert ORDERING in only["inputs"]


def library_used(emulator):
    return dispatches(emulator, rope_pool_fused(**call_arguments()))[0]["library"]


def test_package_uses_its_metallib_or_else_the_embedded_source(emulated, tmp_path):
    assert library_used(emulated) == "source of rope"
    assert emulated.backend.describe() == "compiled at first use from embedded source"
    path = tmp_path / "mlx_fused.metallib"
    path.write_bytes(emulated.metallib())
    with emulated.installed(backend := emulated.load(path)):
        assert library_used(emulated) == backend.describe() == str(path)


@pytest.mark.parametrize(
    "family", sorted(p.parent.name for p in ROOT.glob("kernels/*/kernels.metal"))
)
def test_source_of_a_family_has_its_own_kernels_and_no_others(emulated, tmp_path, family):
    translate(emulated.folder / f"{family}.metal", tmp_path)
    table = (tmp_path / "kernels.cpp").read_text()
    for case in {case.op: case for case in CASES[::-1]}.values():
        emulated.dispatches()
        case.check(mx.float16)
        for launch in emulated.dispatches():
            is_own = launch["library"] == f"source of {family}"
            assert (f'"{launch["kernel"]}"' in table) == is_own


DAMAGE = {
    "missing": (None, "is missing"),
    "empty": (lambda good: b"", "is damaged, or is not a Metal library"),
    "truncated": (lambda good: good[:999], "is damaged: it has 999 of its"),
    "garbled": (lambda good: good[:24] + bytes(len(good)), "Metal rejected the file"),
    "stale": (
        lambda good: good.replace(b"_interface_", b"_interface0"),
        "not built for this version",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_bad_metallib_of_the_package_is_explained_and_nothing_is_written(
    emulated, tmp_path, damage
):
    spoil, cause = DAMAGE[damage]
    path, arguments = tmp_path / "mlx_fused.metallib", call_arguments()
    if spoil:
        path.write_bytes(spoil(emulated.metallib()))
    with emulated.installed(emulated.load(path)):
        with pytest.raises(RuntimeError, match=f"{path}: .*{cause}.*pip install --force-reinstall"):
            mx.eval(rope_pool_fused(**arguments))
        assert not arguments["v_pool"].any()
        path.write_bytes(emulated.metallib())
        assert same_bits(rope_pool_fused(**arguments)[3][1], arguments["v"][0])


def test_register_library_switches_libraries_and_survives_a_bad_one(emulated, tmp_path):
    if mx.is_available(mx.Device(mx.gpu)):
        pytest.skip("register_library addresses the real GPU when there is one")
    paths = [tmp_path / f"{name}.metallib" for name in "ab"]
    with emulated.installed(emulated.load()):
        for path in paths:
            path.write_bytes(emulated.metallib())
            register_library(path)
            assert library_used(emulated) == str(path)
        paths[0].write_bytes(DAMAGE["stale"][0](emulated.metallib()))
        with pytest.raises(
            RuntimeError, match=r"\[register_library\] .*not built for this version"
        ):
            register_library(str(paths[0]))
        assert library_used(emulated) == str(paths[1])


def test_register_library_explains_a_bad_call(tmp_path):
    with pytest.raises(TypeError, match="path must be a str or a path, but got NoneType"):
        register_library(None)
    with pytest.raises(FileNotFoundError, match=r"must name a \.metallib file"):
        register_library(tmp_path / "none.metallib")
    (tmp_path / "empty.metallib").touch()
    cause = "is damaged" if mx.metal.is_available() else "Only Metal loads shader libraries"
    with pytest.raises(RuntimeError, match=cause):
        register_library(tmp_path / "empty.metallib")


@pytest.mark.long
def test_shaders_pass_the_cases_under_address_sanitizer(emulator):
    Emulator.build(sanitize=True)
    code = """
import mlx.core as mx
from emulator import Emulator
from mlx_fused._tools.cli import main
mx.set_cache_limit(0)  # A recycled buffer can be larger than its array, and hide an overrun.
with Emulator(sanitize=True).installed():
    raise SystemExit(main(["selftest", "--cpu"]))
"""
    output = python(code, env=sanitizer_environment())
    assert "emulated metal" in output
    assert " 0 failed" in output


FOUR_BITS = {"k_format": (4, 64), "v_format": (4, 64)}


def attention_dispatches(emulator, call, dtype=mx.bfloat16):
    arguments = call.prepare(dtype)[0]
    emulator.start_afresh()
    mx.eval(paged_attention(**arguments))
    return emulator.dispatches()


@pytest.mark.parametrize(
    ("call", "kernels"),
    [
        (AttentionCall((100, 7), size=128), ["attend_4x8"]),
        (AttentionCall((300, 7), size=128), ["attend_4x8", "merge_spans"]),
        (AttentionCall((300,), size=128, window=100), ["attend_4x8"]),
        (AttentionCall((90, 7), (4, 4), (4, 1), 128), ["attend_4x16"]),
        (AttentionCall((90, 7), (40, 1)), ["attend_2x8", "attend_2x32"]),
        (AttentionCall((90,) * 6, (3,) * 6, size=128), ["attend_4x8", "attend_4x16"]),
        (AttentionCall((90,) * 6, (3,) * 6, size=128, width=700), ["attend_4x8", "merge_spans"]),
        (AttentionCall((9,), size=576), ["attend_16x8", "attend_2x8"]),
        (AttentionCall((100, 7), size=128, **FOUR_BITS), ["attend_4x2"]),
        (AttentionCall((100, 7), heads=(3, 1), size=128, **FOUR_BITS), ["attend_4x8"]),
        (AttentionCall((90, 7), (1, 3), size=128, **FOUR_BITS), ["attend_4x2", "attend_4x8"]),
    ],
)
def test_attention_launches_only_what_its_shapes_call_for(emulated, call, kernels):
    launched = [d["kernel"] for d in attention_dispatches(emulated, call)]
    assert launched == [f"{kernel}_bfloat16" for kernel in kernels]


def test_shared_scratch_is_bound_so_that_its_users_wait_for_one_another(emulated):
    hidden, partials = 4, 18  # As in each family's args.h.
    x, weight = normal(1, 64), normal(2, 64, 64)
    experts = dispatches(emulated, moe.experts(x, mx.array([[0]]), None, weight, weight, weight))
    attention = attention_dispatches(emulated, AttentionCall((300,), size=128))
    for index, both in ((hidden, experts), (partials, attention)):
        assert [index in one["outputs"] for one in both] == [True, True]
        assert [one["temporaries"] for one in both] == [[], []]


def test_widest_heads_fit_in_threadgroup_memory(emulated):
    call = AttentionCall((70,), heads=(8, 1), size=576, k_format=(8, 32), v_format=(4, 32))
    used = [d["threadgroup_bytes"] for d in attention_dispatches(emulated, call, mx.float32)]
    assert 8 << 10 < max(used) <= 16 << 10


def test_attention_over_a_large_pool_causes_no_commit(emulated):
    pool, table = mx.zeros((45 << 20 >> 7, 2, 64), mx.float16), mx.array([[5, 9]])
    mx.eval(pool, q := normal(1, 4, 64, dtype=mx.float16))
    mx.eval(paged_attention(q, pool, pool, mx.array([2]), block_table=table))
    assert [d["commits"] for d in emulated.dispatches()] == [0]


def test_pools_of_32_layers_are_copied_in_three_launches(emulated):
    mx.eval(copy_blocks([mx.zeros((4, 8)) for _ in range(64)], mx.array([0]), mx.array([1])))
    assert [len(d["outputs"]) for d in emulated.dispatches()] == [24, 24, 16]
