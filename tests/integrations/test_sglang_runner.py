"""sglang.install() with SGLang 1.0.1's own code."""

import json
import shutil
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from toolchain import downloaded, python
from versions import skip_old_mlx_lm

pytestmark = [
    pytest.mark.xdist_group("sglang"),
    pytest.mark.long,
    pytest.mark.skipif(sys.version_info < (3, 11), reason="SGLang needs Python 3.11"),
]

SWITCH = "SGLANG_MLX_USE_CUSTOM_ROPE"
BACK_END = "sglang/srt/hardware_backend/mlx"

# The few of SGLang's dependencies that importing its runner needs. Theirs are installed too, since
# the usual build of torch does not import without its CUDA libraries.
DEPENDENCIES = "torch==2.13.0 apache-tvm-ffi==0.1.11 loguru meteorjson msgspec psutil pybase64"
# The test extra normally brings these along.
IF_ABSENT = {"PIL": "pillow", "pydantic": "pydantic"}
# These would bring a second transformers or NumPy.
WITHOUT_DEPENDENCIES = "compressed-tensors==0.18.0 gguf"


@pytest.fixture(scope="module")
def sglang():
    # Its wheels are for Linux, but the MLX back end in them is plain Python.
    wheel = ["--python-version=3.12", "--platform=manylinux_2_34_x86_64", "sglang==1.0.1"]
    return downloaded("sglang-1.0.1-whole", "--no-deps", *wheel, *WITHOUT_DEPENDENCIES.split())


@pytest.fixture(scope="module")
def runs(sglang, tmp_path_factory):
    """What each way of serving gave. SGLang is slow to import, so two interpreters do them all."""
    name = f"sglang-1.0.1-dependencies-{sys.implementation.cache_tag}"
    absent = [package for module, package in IF_ABSENT.items() if not find_spec(module)]
    dependencies = downloaded("-".join([name, *absent]), *DEPENDENCIES.split(), *absent)
    code = """
import json, pathlib, sys
order, root, sglang, dependencies = sys.argv[1:]
sys.path = [sglang, *sys.path, dependencies]
sys.dont_write_bytecode = False  # Most of the first import is compiling.
from integrations import sglang_serving
pathlib.Path(root, order).write_text(json.dumps(getattr(sglang_serving, order)(root)))
"""
    root, results = tmp_path_factory.mktemp("sglang"), {}
    env = {"HF_HUB_OFFLINE": "1", "SGLANG_CACHE_DIR": str(root)}
    for order in ("import_first", "install_first"):
        python(code, order, root, sglang, dependencies, env=env)
        results |= json.loads((root / order).read_text())
    return results


@pytest.fixture(autouse=True, scope="module")
def _switch_is_unset():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(SWITCH, raising=False)
        yield


def assert_serves_as_stock(served, stock):
    assert served["cached slots changed"] == 0
    assert served["answers"] == stock["answers"]
    np.testing.assert_allclose(served["pool"], stock["pool"], atol=1e-3)


@pytest.mark.parametrize(
    "order",
    [
        "install, import",
        "import, install",
        "runner with the kernel, install",
        "installed twice llama",
    ],
)
def test_kernel_runs_in_each_layer_and_leaves_cached_prefixes_alone(runs, order):
    assert runs[order]["kernels in a step"] == [3]
    assert_serves_as_stock(runs[order], runs["stock llama"])


def test_kernel_without_the_mend_overwrites_the_prefix_and_changes_a_later_answer(runs):
    served, stock = runs["kernel without install"], runs["stock llama"]
    assert served["cached slots changed"] > 0
    assert served["answers"]["alone"] == stock["answers"]["alone"]
    assert served["answers"]["next turn"] != stock["answers"]["next turn"]


def test_sglang_itself_fills_each_slot_that_it_gave_out_and_no_other(runs):
    served = runs["install, import"]
    filled = np.array(served["pool"]).any(axis=(2, 3))
    given = np.isin(range(len(filled)), range(1, served["slots given out"] + 1))
    assert filled[given].all()
    assert not filled[~given].any()


@pytest.mark.parametrize("order", ["runner without the kernel, install", "unexpected layout"])
def test_runner_that_did_not_get_the_kernel_serves_as_before(runs, order):
    assert runs[order]["kernels in a step"] == [0]
    assert runs[order] == runs["stock llama"]


@pytest.mark.parametrize(
    ("model", "layers"),
    [
        ("layer without RoPE", 2),
        ("layer with another base", 2),
        pytest.param("dynamic NTK", 0, marks=skip_old_mlx_lm("has no dynamic NTK for Llama")),
        ("linear scaling", 0),
        ("pool of another dtype", 0),
        ("sliding window", 0),
        ("radix cache off", 0),
    ],
)
def test_kernel_runs_only_in_the_layers_that_it_suits(runs, model, layers):
    assert_serves_as_stock(runs[f"installed twice {model}"], runs[f"stock {model}"])
    assert runs[f"installed twice {model}"]["kernels in a step"] == [layers]


@pytest.fixture
def back_end(sglang, tmp_path):
    """A copy of SGLang's MLX back end and plugin loader, which imports without torch."""
    shutil.copytree(sglang / BACK_END, tmp_path / BACK_END, ignore=shutil.ignore_patterns("__*"))
    shutil.copytree(sglang / "sglang/srt/plugins", tmp_path / "sglang/srt/plugins")
    shutil.copy(sglang / "sglang/srt/environ.py", tmp_path / "sglang/srt")
    return tmp_path


STEPS = {
    "find": "sys.path.insert(0, sys.argv[1])",
    "import": "import sglang.srt.hardware_backend.mlx.aot",
    "install": "mlx_fused.sglang.install()",
    "plugin": "from sglang.srt.plugins import load_plugins; load_plugins()",
    "on": f"os.environ['{SWITCH}'] = '1'",
    "select": """
from types import SimpleNamespace
import mlx.nn, numpy
from sglang.srt.hardware_backend.mlx import aot
layer = SimpleNamespace(rope=mlx.nn.RoPE(32), n_heads=4)
kernels = aot.MLX_AOT_KERNEL_REGISTRY.build_kernel_set(sample_attn=layer, n_kv_heads=2, head_dim=32)
seen["selected"] = kernels.rope.rope_pool_fused is mlx_fused.rope_pool_fused
""",
    "decode": """
seen["slots"] = str(aot.MlxAOTKernelContext.from_decode(
    aot_kernels=kernels, kv_pool=[], req_ids=["a"], req_pool_idx={"a": 0},
    req_to_token_pool=SimpleNamespace(req_to_token=numpy.array([[7]])),
    layer_caches=[[SimpleNamespace(offset=0)]],
).rope.new_token_slots)
""",
    "call": """
from sgl_kernel import metal
from helpers import call_arguments, same_bits
call = call_arguments()
seen["writes"] = same_bits(metal.rope_pool_fused(**call)[3][call["slots"]], call["v"])
""",
}


def after(steps, folder):
    """What a new interpreter has seen after these steps. "find" makes SGLang importable."""
    code = [
        "import json, os, sys, warnings, mlx_fused",
        "seen = {'warning': ''}",
        "warnings.showwarning = lambda message, *_: seen.update(warning=str(message))",
        *(STEPS[step] for step in steps.split()),
        f"print(json.dumps(seen | {{'switch': os.environ.get('{SWITCH}')}}))",
    ]
    return json.loads(python("\n".join(code), folder))


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("steps", ["install find", "find on plugin"])
def test_sglang_gets_the_kernel_and_no_slots_while_a_direct_call_writes(back_end, steps):
    seen = after(f"{steps} select decode call", back_end)
    assert seen == {"selected": True, "slots": "None", "writes": True, "switch": "1", "warning": ""}


def test_install_does_not_import_sglang(back_end):
    (back_end / "sglang/__init__.py").write_text("raise ImportError('No module named triton')")
    assert after("find install", back_end) == {"switch": "1", "warning": ""}


@pytest.mark.parametrize("steps", ["find install", "find import install"])
@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("aot.py", "req_to_token_pool", "table", "from_decode"),
        ("aot.py", "kv_pool: Any | None,", "kv_pool: Any, slots=None,", "from_decode"),
        ("aot.py", "def from_decode", "def for_step", "from_decode"),
        ("aot.py", "new_token_slots", "slots", "MlxAOTRoPEContext"),
        ("kv_cache/attention_wrapper.py", "_rope_custom_aot", "_rotate", "_rope_custom_aot"),
        ("model_runner.py", "release_request_row", "release", "release_request_row"),
    ],
)
def test_unexpected_layout_is_named_and_leaves_the_switch_off(
    back_end, steps, file, old, new, named
):
    edit(back_end / BACK_END / file, old, new)
    seen = after(steps, back_end)
    assert seen["switch"] is None
    assert named in seen["warning"]


def test_sglang_without_an_mlx_back_end_leaves_the_switch_off(back_end):
    shutil.rmtree(back_end / BACK_END)
    seen = after("find install", back_end)
    assert seen["switch"] is None
    assert "not laid out as 1.0.1 is" in seen["warning"]


@pytest.mark.parametrize(
    "steps", ["find on install", "find install on", "find on plugin", "install find"]
)
def test_unexpected_layout_never_gets_the_kernel_though_the_switch_was_on(back_end, steps):
    edit(back_end / BACK_END / "aot.py", "req_to_token_pool", "table")
    seen = after(f"{steps} select call", back_end)
    assert "from_decode" in seen.pop("warning")
    assert seen == {"selected": False, "writes": True, "switch": "0"}
