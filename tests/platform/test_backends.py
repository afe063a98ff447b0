"""What every back end owes a launch, whatever its op."""

import re

import mlx.core as mx
import pytest

from helpers import call_arguments, normal, same_bits
from mlx_fused import moe, rope_pool_fused
from probe import probing
from toolchain import ROOT


def test_unknown_kernel_is_an_error_and_nothing_is_written(backend):
    arguments = call_arguments()
    with probing("misname"), pytest.raises(RuntimeError, match=r"kernel (named )?nameless"):
        mx.eval(rope_pool_fused(**arguments))
    assert not arguments["v_pool"].any()


@pytest.mark.usefixtures("exact_memory")
def test_scratch_memory_lasts_for_a_call_and_no_longer(backend):
    gates = [normal(64, 1024, seed=seed) for seed in range(8)]
    up = normal(64, 1024, seed=8)
    expected = [moe.silu_mul(moe.silu_mul(gate, up), up) for gate in gates]
    mx.eval(expected)
    mx.synchronize()
    before = mx.get_active_memory()
    with probing("twice"):
        got = [moe.silu_mul(gate, up) for gate in gates]
        mx.eval(got)
    mx.synchronize()
    assert mx.get_active_memory() - before < (len(got) + 1) * up.nbytes
    assert all(map(same_bits, got, expected))


# What each folder may include, beside itself. A family may also include its own kernels.
BELOW = {
    "kernels/common": [],
    "kernels/paged": ["kernels/common"],
    "csrc/mlx_compat": [],
    "csrc/backend": ["kernels/common", "csrc/mlx_compat"],
    "csrc/core": ["kernels/common", "csrc/mlx_compat", "csrc/backend"],
    "csrc/paged": [
        "kernels/common",
        "kernels/paged",
        "csrc/mlx_compat",
        "csrc/backend",
        "csrc/core",
    ],
}
for family in (path.name for path in (ROOT / "csrc/ops").iterdir()):
    BELOW[f"kernels/{family}"] = ["kernels/common", "kernels/paged"]
    BELOW[f"csrc/ops/{family}"] = [*BELOW["csrc/paged"], "csrc/paged", f"kernels/{family}"]


@pytest.mark.parametrize("folder", BELOW)
def test_includes_point_one_way(folder):
    text = "".join(path.read_text() for path in (ROOT / folder).rglob("*.*"))
    included = set(re.findall(r'#include "((?:csrc|kernels)/.*)"', text))
    allowed = tuple(f"{name}/" for name in [folder, *BELOW[folder]])
    assert included
    assert {name for name in included if not name.startswith(allowed)} == set()
