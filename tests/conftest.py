"""Runs a test on each back end that this machine has, or can emulate."""

import os
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import mlx.core as mx
import pytest
from hypothesis import HealthCheck, settings

from emulator import Emulator
from mlx_fused._backends import CPU_VARIANTS, GPU_VARIANTS, Variant, default_backend
from mlx_fused._integrations.mlx_lm.startup import check, tune
from mlx_fused._tools.verify.arrays import DTYPES
from toolchain import CACHE, LLVM, require

# Otherwise MLX rounds the inputs of float32 matrix products to 10 bits on some GPUs.
os.environ["MLX_ENABLE_TF32"] = "0"

# MLX's CUDA build does not write its cache of compiled kernels atomically, so a worker could load
# half of another's file.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ.setdefault("MLX_PTX_CACHE_DIR", str(CACHE / f"ptx-{worker}"))

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

GRID_VARIANTS = (*GPU_VARIANTS, Variant(heads_per_thread=2), Variant(heads_per_thread=4))
PATHS = [
    *(("cpu", variant) for variant in CPU_VARIANTS),
    *((name, variant) for name in ("emulator", "gpu") for variant in GRID_VARIANTS),
]


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that take long")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("it takes long; pass --long, as .ci/run does")


# The start-up check takes seconds in the emulator, and most tests have the same small model.
_fault_of = check.fault_of
_fault_on = cache(lambda backend, use: _fault_of(use))
check.fault_of = lambda use: _fault_on(default_backend(), use)

# The same goes for the tuning, on a GPU that the workers share.
_time_uses = tune.time_uses
_timed_on = cache(lambda device, use: _time_uses([use]))
tune.time_uses = lambda uses: {
    use: timing for use in uses for timing in _timed_on(str(mx.default_device()), use).values()
}


@pytest.fixture
def fresh_checks(monkeypatch):
    """The start-up check and the tuning remember nothing, as outside the tests."""
    monkeypatch.setattr(check, "fault_of", _fault_of)
    monkeypatch.setattr(tune, "time_uses", _time_uses)


@pytest.fixture(scope="session")
def emulator():
    require("clang++-19", how=LLVM)
    return Emulator()


@contextmanager
def running_on(name, request):
    if name == "gpu" and not mx.is_available(mx.Device(mx.gpu)):
        pytest.skip("MLX has no GPU here")
    with ExitStack() as stack:
        stack.enter_context(mx.stream(mx.gpu if name == "gpu" else mx.cpu))
        if name == "emulator":
            stack.enter_context(request.getfixturevalue("emulator").installed())
        yield name


@pytest.fixture(params=["cpu", "emulator", "gpu"])
def backend(request):
    """Each back end. One that MLX has and the package lacks makes its tests fail."""
    with running_on(request.param, request) as name:
        yield name


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """Each real back end."""
    with running_on(request.param, request) as name:
        yield name


@pytest.fixture(params=PATHS, ids=lambda path: f"{path[0]}-{path[1]}")
def path(request):
    """Each back end, with each instruction set or way of dispatching."""
    name, variant = request.param
    with running_on(name, request), variant.forced():
        yield name


@pytest.fixture
def emulated(request):
    """The emulator, installed."""
    with running_on("emulator", request):
        yield request.getfixturevalue("emulator")


@pytest.fixture
def exact_memory():
    """A buffer that MLX recycles from an earlier test can be larger than its array."""
    limit = mx.set_cache_limit(0)
    mx.clear_cache()
    yield
    mx.set_cache_limit(limit)


@pytest.fixture
def quantized_matmul(monkeypatch):
    """MLX's CUDA build lacks this op for most shapes, so there it reads the pools from the CPU."""
    if mx.cuda.is_available():
        monkeypatch.setattr(mx, "quantized_matmul", partial(mx.quantized_matmul, stream=mx.cpu))


@pytest.fixture(params=DTYPES.values(), ids=DTYPES.keys())
def dtype(request):
    return request.param
