"""sglang.install(), each time in a new interpreter."""

import sys
import zipfile

import pytest

from toolchain import cached_folder, missing, python, run

REACHES_US = """
import mlx_fused, os
from sgl_kernel import metal
assert metal._metal is not None and metal._IMPORT_ERROR is None
assert metal.rope_pool_fused is mlx_fused.rope_pool_fused
print(os.environ["SGLANG_MLX_USE_CUSTOM_ROPE"])
"""
INSTALL = "import mlx_fused; mlx_fused.sglang.install(); mlx_fused.sglang.install()\n"


def with_package(folder, **modules):
    (folder / "sgl_kernel").mkdir()
    for name, text in modules.items():
        (folder / "sgl_kernel" / f"{name}.py").write_text(text)
    return f"import sys; sys.path.insert(0, {str(folder)!r})\n"


def test_install_without_sgl_kernel_turns_the_switch_on():
    assert python(INSTALL + REACHES_US).strip() == "1"


def test_install_respects_a_switch_that_is_off():
    assert python(INSTALL + REACHES_US, env={"SGLANG_MLX_USE_CUSTOM_ROPE": "0"}).strip() == "0"


@pytest.mark.parametrize(
    "metal", [None, "_metal, _IMPORT_ERROR = None, OSError()", "raise ImportError('no Metal')"]
)
def test_install_keeps_the_rest_of_an_installed_sgl_kernel(tmp_path, metal):
    modules = {"__init__": "own = 1", "other": "own = 2"} | ({"metal": metal} if metal else {})
    rest = "import sgl_kernel.other; print(sgl_kernel.own, sgl_kernel.other.own)"
    assert python(with_package(tmp_path, **modules) + INSTALL + REACHES_US + rest).split() == list(
        "112"
    )


def test_install_does_not_hide_a_broken_sgl_kernel(tmp_path):
    with pytest.raises(
        RuntimeError, match=r"sgl_kernel is installed, but does not import: .*libfoo"
    ):
        python(with_package(tmp_path, __init__="import libfoo") + INSTALL)


@pytest.mark.parametrize(("switch", "expected"), [("1", "True"), ("0", "False"), ("", "False")])
def test_plugin_installs_in_a_worker_only_if_the_switch_is_on(switch, expected):
    code = """
import sys
from importlib.metadata import entry_points
entry_points(group="sglang.srt.plugins")["mlx_fused"].load()()
print("sgl_kernel.metal" in sys.modules)
"""
    assert python(code, env={"SGLANG_MLX_USE_CUSTOM_ROPE": switch}).strip() == expected


def sglang_sources():
    """SGLang's own MLX back end, from its wheel, without the rest of the engine."""

    def fill(folder, final):
        target = [
            "--python-version=3.12",
            "--platform=manylinux_2_34_x86_64",
            "--only-binary=:all:",
        ]
        run(
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            *target,
            "-d",
            folder,
            "sglang==1.0.1",
        )
        wheel = next(folder.glob("*.whl"))
        with zipfile.ZipFile(wheel) as archive:
            wanted = ("sglang/srt/hardware_backend/mlx/", "sglang/srt/environ.py")
            names = [name for name in archive.namelist() if name.startswith(wanted)]
            archive.extractall(folder, [name for name in names if "__init__" not in name])
        wheel.unlink()

    try:
        return cached_folder("sglang-1.0.1", fill)
    except RuntimeError as error:
        missing(f"SGLang's wheel could not be downloaded: {error}")


def test_sglangs_own_code_selects_and_calls_our_kernel():
    code = """
import sys
from types import SimpleNamespace
sys.path.insert(0, sys.argv[1])
import mlx.core as mx, mlx_fused
mlx_fused.sglang.install()
from sglang.srt.hardware_backend.mlx import aot
from sglang.srt.hardware_backend.mlx.kv_cache.attention_wrapper import MLXAttentionWrapper
from architectures import build
from helpers import distance, normal, primitives

attention = build("llama").layers[0].self_attn
registry = aot.MLX_AOT_KERNEL_REGISTRY
kernels = registry.build_kernel_set(sample_attn=attention, n_kv_heads=2, head_dim=32)
pool = SimpleNamespace(k_buffer=[mx.zeros((8, 2, 32))], v_buffer=[mx.zeros((8, 2, 32))])
positions, slots = mx.array([5, 40, 7]), mx.array([6, 0, 3])
q, k, v = (normal(3, heads, 1, 32, seed=seed) for seed, heads in enumerate((4, 2, 2)))
context = aot.MlxAOTRoPEContext(kernels.rope, pool, slots)
q_rot, _ = MLXAttentionWrapper._rope_custom_aot(q, k, v, positions, 0, context)
print("RopePoolFused" in primitives(q_rot), max(
    distance(q_rot, attention.rope(q, offset=positions)),
    distance(pool.k_buffer[0][slots], attention.rope(k, offset=positions)[:, :, 0]),
    distance(pool.v_buffer[0][slots], v[:, :, 0]),
) < 1e-4)
"""
    assert python(code, sglang_sources()).split()[-2:] == ["True", "True"]
