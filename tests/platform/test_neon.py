"""The NEON loops, under qemu, on the one list of cases. On an Arm machine they run natively."""

import subprocess

import mlx.core as mx
import pytest

from mlx_fused._extension import ext
from mlx_fused._tools.verify.arrays import DTYPES
from mlx_fused._tools.verify.cases import CASES
from toolchain import LLVM, MLX_ROOT, ROOT, require, run

pytestmark = [pytest.mark.xdist_group("neon"), pytest.mark.long]

FLAGS = ["-std=c++20", "-DNDEBUG", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}"]
COMPILERS = {
    "clang": ["clang++-19", "--target=aarch64-linux-gnu"],
    "gcc": ["aarch64-linux-gnu-g++"],
}


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    require("clang++-19", how=LLVM)
    require(
        "qemu-aarch64", *COMPILERS["gcc"], how="apt-get install qemu-user g++-aarch64-linux-gnu"
    )
    library = tmp_path_factory.mktemp("neon") / "remote.so"
    mlx = [f"-isystem{MLX_ROOT / 'include'}", MLX_ROOT / "lib/libmlx.so"]
    run(
        "clang++-19",
        *FLAGS,
        "-shared",
        "-fPIC",
        ROOT / "tests/platform/cross/remote_backend.cpp",
        *mlx,
        "-o",
        library,
    )
    return library


@pytest.fixture(scope="module", params=COMPILERS)
def neon(bridge, request):
    runner = bridge.with_name(request.param)
    families = sorted(ROOT.glob("kernels/*/kernels.cpp"))
    calls = " ".join(f"X({path.parent.name}, with)" for path in families)
    runner.with_name("mlx_fused_families.h").write_text(
        f"#define MF_FOR_EACH_FAMILY(X, with) {calls}\n"
    )
    sources = ROOT / "tests/platform/cross/remote_runner.cpp", *families
    options = ["-O3", "-static", "-DMLX_FUSED_CPU_ENTRIES=baseline_entries", f"-I{runner.parent}"]
    run(*COMPILERS[request.param], *FLAGS, *options, *sources, "-o", runner)
    with subprocess.Popen(
        ["qemu-aarch64", runner], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as qemu:
        yield ext.load_backend(str(bridge), f"{qemu.stdin.fileno()} {qemu.stdout.fileno()}")


@pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
def test_cases_match_the_oracle(neon, op):
    ext.set_backend(False, neon, "")
    try:
        with mx.stream(mx.cpu):
            for case in (case for case in CASES if case.op == op):
                for dtype in DTYPES.values():
                    case.check(dtype)  # Raises Mismatch.
    finally:
        ext.set_backend(False, None, "")
