"""Importing the package, its public names, its stubs and its command."""

import ast
import json
import re
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_fused
import stubs
from mlx_fused import _build, _ops
from mlx_fused._extension import ext
from mlx_fused._mlx_versions import NANOBIND_OF
from mlx_fused._tools.bench import report, timing
from mlx_fused._tools.cli import main
from toolchain import python, run
from versions import OLD_MLX, skip_old_mlx

PACKAGE = Path(mlx_fused.__file__).parent


def import_error(setup):
    code = f"import sys\n{setup}\ntry:\n import mlx_fused\nexcept ImportError as e:\n print(e)"
    return python(code)


def test_another_mlx_is_refused_before_the_extension_loads():
    message = import_error(
        "import mlx.core as mx; mx.__version__ = '0.31.0'; sys.modules['mlx_fused._ext'] = 0"
    )
    assert f"built against MLX {_build.MLX_VERSION}, but MLX 0.31.0 is installed" in message
    assert re.search(rf"pip install 'mlx\S*=={_build.MLX_VERSION}'", message)
    assert "can be built only against MLX 0.32.0, " in message


def test_another_mlx_of_the_table_gets_the_command_that_builds_for_it_too():
    other = next(version for version in NANOBIND_OF if version != _build.MLX_VERSION)
    message = import_error(f"import mlx.core as mx; mx.__version__ = '{other}'")
    assert f"MLX_FUSED_MLX={other} pip install --force-reinstall --no-deps" in message
    assert re.search(rf"pip install 'mlx\S*=={_build.MLX_VERSION}'", message)


def test_mlx_without_a_back_end_is_explained():
    message = import_error("sys.modules['mlx.core'] = None")
    assert "with a back end, but MLX did not load" in message
    assert "pip install 'mlx" in message


def test_another_nanobind_is_explained():
    stand_in = "types.SimpleNamespace(shares_mlx_types=False)"
    message = import_error(f"import types; sys.modules['mlx_fused._ext'] = {stand_in}")
    assert f"built with nanobind {_build.NANOBIND_VERSION}" in message
    assert f"needs nanobind {NANOBIND_OF[mx.__version__]}" in message
    assert f"MLX_FUSED_MLX={mx.__version__} pip install --force-reinstall" in message


def test_extension_that_does_not_load_is_explained():
    assert "did not load" in import_error("sys.modules['mlx_fused._ext'] = None")


def test_gpu_without_a_back_end_fails_at_the_call_and_leaves_the_cpu_working():
    if mx.is_available(mx.Device(mx.gpu)):
        pytest.skip("this needs an MLX without a GPU, beside which no GPU back end can load")
    code = """
import mlx.core as mx
mx.cuda.is_available = lambda: True
from mlx_fused import _extension, moe
print(moe.silu_mul(mx.zeros(1), mx.ones(1)).item())
try:
    _extension.ext.backend_for(True)
except RuntimeError as error:
    print(error)
"""
    assert re.fullmatch(
        r"0.0\n.*no back end for this GPU: .* pip install --force.*\n", python(code)
    )


def test_import_loads_neither_numpy_nor_mlx_lm():
    assert (
        python("import mlx_fused, sys; print({'numpy', 'mlx_lm'} & set(sys.modules))") == "set()\n"
    )


def test_only_the_interface_is_public():
    def public(module):
        return {name for name in vars(module) if not name.startswith("_")} - {"mx"}

    ops = {
        "append_kv",
        "copy_blocks",
        "add_rms_norm",
        "gated_delta_step",
        "locate_tokens",
        "paged_attention",
        "rope",
        "rope_pool_fused",
    }
    others = {"Rotary", "moe", "register_library", "sglang"}
    others |= {"PrefixCache", "accelerate", "cache_stats", "restore", "to_paged"}
    assert public(mlx_fused) == ops | others
    assert public(mlx_fused.moe) == {
        "route",
        "experts",
        "silu_mul",
        "weighted_sum",
        "weighted_sum_rms_norm",
    }
    assert public(mlx_fused.sglang) == {"install"}
    assert public(mlx_fused.Rotary) == {"from_config", "from_module", "from_tables"}


def test_package_is_typed_and_bundles_no_libmlx():
    names = {path.name for path in PACKAGE.iterdir()}
    assert {"py.typed", "_ext.pyi"} <= names
    assert not names & {"libmlx.so", "libmlx.dylib"}


@skip_old_mlx("needs a nanobind that may spell a stub in another way")
def test_stub_is_the_one_that_the_bindings_generate():
    def declarations(text):
        body = ast.parse(text).body
        return [
            ast.dump(node) for node in body if not isinstance(node, ast.Import | ast.ImportFrom)
        ]

    committed = (PACKAGE / "_ext.pyi").read_text()
    assert declarations(committed) == declarations(stubs.generate()), "Run: ./dev stubs"


def test_info_names_the_back_end_and_the_instruction_set():
    output = run(sys.executable, "-m", "mlx_fused", "info")
    expected = "metal" if mx.metal.is_available() else "cuda" if mx.cuda.is_available() else "cpu"
    assert re.search(rf"^back end: +{expected}$", output, re.MULTILINE)
    assert ext.instruction_sets()[0] in output
    assert mx.__version__ in output


def test_info_reports_a_missing_metallib_and_fails(emulated, capsys, tmp_path):
    with emulated.installed(emulated.load(tmp_path / "gone.metallib")):
        assert main(["info", "--cpu"]) == 1
    assert re.search("fault: .*gone.metallib: the file is missing", capsys.readouterr().out)


def test_selftest_passes(device, capsys):
    assert main(["selftest"]) == 0
    assert re.search(r"\n\d{3,} passed, 0 failed", capsys.readouterr().out)


def test_selftest_reports_a_wrong_kernel_and_fails(monkeypatch, capsys):
    right = _ops.rope
    monkeypatch.setattr(_ops, "rope", lambda *a, scale, **k: right(*a, scale=scale * 1.0001, **k))
    assert main(["selftest"]) == 1
    assert re.search(r"FAILED rope, plain, float32, .*elements wrong", capsys.readouterr().out)


@pytest.mark.long
def test_bench_writes_a_table_json_and_a_plot(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(timing.Chain, "layers", 2)
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    assert main(["bench", "--tokens", "2", *files]) == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["op"] for result in results] == list(report.CONTESTS)
    keys = {"op", "tokens", "moved_bytes", "fused", "split", "one_op", "stock", "speedup"}
    assert all(result.keys() == keys for result in results)
    assert all(r["speedup"] == min(r["stock"].values()) / r["fused"] for r in results)
    assert capsys.readouterr().out.count("x  ") == len(results)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_bench_forces_the_choices_that_it_is_given(monkeypatch, capsys):
    monkeypatch.setattr(timing.Chain, "layers", 1)
    forced, force = [], ext.force_plans
    monkeypatch.setattr(ext, "force_plans", lambda **k: (forced.append(k), force(**k)))
    choices = ["--cores", "10", "--most-spans", "16", "--most-workers", "4"]
    assert main(["bench", "--ops", "attention_long", "--tokens", "1", *choices]) == 0
    assert "Forced: cores 10, most_spans 16, most_workers 4\n" in capsys.readouterr().out
    assert forced[0].items() >= {"cores": 10, "most_spans": 16, "most_workers": 4}.items()
    assert forced[-1] == {}


def results_of(step):
    """Everything that a step returns, flat and in float32."""

    def flat(x):
        if isinstance(x, mx.array):
            return [x.astype(mx.float32).flatten()]
        if isinstance(x[0], mx.array) and x[0].dtype == mx.uint32:
            return flat(mx.dequantize(*x, group_size=64, bits=8))
        return [part for one in x for part in flat(one)]

    return flat(step())


@pytest.mark.parametrize("op", report.CONTESTS)
def test_bench_baselines_compute_what_the_op_does(monkeypatch, op):
    if op in ("experts", "linear") and OLD_MLX:
        pytest.skip(f"MLX {mx.__version__} may be 5% off in a quantized product of bfloat16")
    # A longer chain would add up more of bfloat16's roundings, and hide a small mistake.
    monkeypatch.setattr(timing.Chain, "layers", 1)

    def contest():
        mx.random.seed(0)
        return report.CONTESTS[op](2)

    fused = results_of(contest().fused)
    for name in contest().stock:
        for ours, stock in zip(fused, results_of(contest().stock[name]), strict=True):
            assert mx.linalg.norm(stock - ours) < 0.01 * mx.linalg.norm(ours), name


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["bench", "--tokens", "0"],
        ["bench", "--most-spans", "7"],
        ["bench", "--json", "no/such/folder.json"],
        ["bench", "--plot", "a.txt"],
    ],
)
def test_bad_flags_are_refused_before_any_work(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "error:" in capsys.readouterr().err
