"""The plan and the Metal back end, as the emulator sees them."""

import mlx.core as mx
import pytest

from emulator import Emulator
from emulator.translate import InvalidMetal, translate
from helpers import call_arguments, normal, same_bits
from mlx_fused import append_kv, moe, register_library, rope_pool_fused
from mlx_fused._backends import Variant
from toolchain import LLVM, python, require, run

OPTIONS = ("access", "norm", "quantize", "traditional", "locator", "angles", "heads_per_thread")
BY_ELEMENT, BY_HALF, WHOLE = range(3)
K_POOL, V_POOL, Q_OUT, K_OUT, ORDERING = 9, 12, 15, 16, 30


def dispatches(emulator, outputs):
    emulator.dispatches()
    mx.eval(outputs)
    return [d | dict(zip(OPTIONS, d["constants"], strict=True)) for d in emulator.dispatches()]


def test_fused_path_is_one_dispatch_with_no_idle_thread(emulated):
    arguments = call_arguments(64, 128, dtype=mx.bfloat16)
    (only,) = dispatches(emulated, rope_pool_fused(**arguments))
    assert only["kernel"] == "rope_fused_bfloat16"
    assert only["outputs"] == [K_POOL, V_POOL, Q_OUT, K_OUT]
    elements = sum(arguments[name].size for name in "qkv")
    assert only["threadgroups"] * only["threads"] * 16 * only["heads_per_thread"] == elements


def test_split_path_is_three_dispatches_that_share_no_output(emulated):
    with Variant(split=True).forced():
        split = dispatches(emulated, rope_pool_fused(**call_arguments()))
    assert [(d["kernel"], d["outputs"]) for d in split] == [
        ("rope_q_float32", [Q_OUT]),
        ("rope_k_float32", [K_POOL, K_OUT]),
        ("rope_v_float32", [V_POOL]),
    ]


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


@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (512, 2), (2048, 4)])
def test_threads_take_more_heads_in_larger_calls(emulated, tokens, heads):
    (only,) = dispatches(emulated, rope_pool_fused(**call_arguments(tokens, 128)))
    assert only["heads_per_thread"] == heads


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
    ):
        assert len(dispatches(emulated, outputs)) == 1


def test_readers_named_by_depends_are_bound_so_that_metal_waits_for_them(emulated):
    arguments = call_arguments()
    arguments["k_pool"] = mx.depends(arguments["k_pool"], [arguments["k_pool"].sum()])
    (only,) = dispatches(emulated, rope_pool_fused(**arguments))
    assert ORDERING in only["inputs"]


def library_used(emulator):
    return dispatches(emulator, rope_pool_fused(**call_arguments()))[0]["library"]


def test_package_uses_its_metallib_or_else_the_embedded_source(emulated, tmp_path):
    assert library_used(emulated) == "source"
    assert emulated.backend.describe() == "compiled at first use from embedded source"
    path = tmp_path / "mlx_fused.metallib"
    path.write_bytes(emulated.metallib())
    with emulated.installed(backend := emulated.load(path)):
        assert library_used(emulated) == backend.describe() == str(path)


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
    runtime = run("clang++-19", "-print-file-name=libclang_rt.asan-x86_64.so").strip()
    options = "detect_leaks=0:protect_shadow_gap=0"
    output = python(code, env={"LD_PRELOAD": runtime, "ASAN_OPTIONS": options})
    assert "emulated metal" in output
    assert " 0 failed" in output


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("double twice(double x) { return x + x; }", "double"),
        ("float first(float* x) { return *x; }", "no address space"),
        ("inline uint down(uint n) { return n ? down(n - 1) : 0; }", "no recursion"),
        ("struct A { uint x; uint get() { return x; } };", "member function"),
        ("float fused(float x) { return metal::fma(x, x, x); }", "undeclared identifier 'metal'"),
        ("bfloat narrow(float x) { return x; }", "bfloat is implicit"),
        ("uint f(uint x) { if constexpr (true) { return x; } }", r"before C\+\+17"),
        ("const uint limit = 4;", "constant address space"),
        (
            "[[kernel]] void k(device uint*, uint [[thread_position_in_grid]]) {}",
            "expected a device",
        ),
    ],
)
def test_translation_refuses_what_metal_does(tmp_path, source, complaint):
    require("clang++-19", how=LLVM)
    (tmp_path / "bad.metal").write_text(source + "\n")
    with pytest.raises(InvalidMetal, match=complaint):
        translate(tmp_path / "bad.metal", tmp_path)
