"""sglang.install() without SGLang, each time in a new interpreter."""

import pytest

from toolchain import python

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


def test_direct_call_writes_the_pools():
    code = """
from sgl_kernel.metal import rope_pool_fused
from helpers import call_arguments, same_bits
call = call_arguments()
_, k, k_pool, v_pool = rope_pool_fused(**call)
print(same_bits(k_pool[call["slots"]], k), same_bits(v_pool[call["slots"]], call["v"]))
"""
    assert python(INSTALL + code).split() == ["True", "True"]


def test_folder_that_is_only_named_sglang_is_not_taken_for_it(tmp_path):
    (tmp_path / "sglang").mkdir()
    code = "import sys; sys.path.insert(0, sys.argv[1])\n" + INSTALL + REACHES_US
    assert python(code, tmp_path).strip() == "1"
