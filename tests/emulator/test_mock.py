"""The mock counts commits by the rules of MLX's CommandEncoder."""

import ctypes
import json

import pytest

from emulator.build import HERE, build_library
from emulator.translate import CLANG
from toolchain import LLVM, MLX_ROOT, require

pytestmark = pytest.mark.xdist_group("emulator-mock")

SMALL, LARGE, BELOW_LIMIT, MEBI = 0, 1, 2, 1 << 20


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    require(CLANG, how=LLVM)
    target = tmp_path_factory.mktemp("mock") / "probe.so"
    build_library(
        HERE / "shaders/arguments.metal",
        target,
        sanitize=False,
        sources=[HERE / "mock/probe.cpp"],
        host_options=[
            f"-I{HERE / 'mock'}",
            f"-isystem{MLX_ROOT / 'include'}",
            '-DEMULATED_FOLDER=""',
        ],
        libraries=[MLX_ROOT / "lib/libmlx.so"],
    )
    library = ctypes.CDLL(str(target))
    library.probe_dispatch.restype = ctypes.c_char_p
    return library


@pytest.fixture
def probe(built):
    built.emulator_start_afresh()
    sizes = {SMALL: 1, LARGE: 65 * MEBI, BELOW_LIMIT: 21 * MEBI}
    for array, elements in sizes.items():
        built.probe_allocate(array, elements)
    yield built
    for array in sizes:
        built.probe_allocate(array, 1)


def dispatch(probe, array, set_buffer=False):
    probe.probe_set_pipeline()
    if set_buffer:
        probe.probe_set_buffer(array, 0)
    probe.probe_set_output(array, 0)
    return json.loads(probe.probe_dispatch())


def test_log_has_the_grid_the_threadgroup_memory_and_the_lookups(probe):
    assert probe.probe_set_pipeline() == 32
    line = dispatch(probe, SMALL)
    assert (line["threadgroups"], line["threads"]) == ([1, 2, 3], [4, 5, 6])
    assert (line["threadgroup_bytes"], line["lookups"]) == (32 + 48, 2)


def test_command_buffer_holds_21_dispatches(probe):
    assert [dispatch(probe, SMALL)["commits"] for _ in range(42)] == [0] * 20 + [1] * 21 + [2]


def test_large_array_causes_a_commit_at_every_dispatch(probe):
    assert [dispatch(probe, LARGE)["commits"] for _ in range(3)] == [1, 2, 3]


def test_large_array_is_not_counted_after_set_buffer(probe):
    assert [dispatch(probe, LARGE, set_buffer=True)["commits"] for _ in range(3)] == [0, 0, 0]


def test_buffer_counts_once_and_another_at_its_address_counts_again(probe):
    assert [dispatch(probe, BELOW_LIMIT)["commits"] for _ in range(2)] == [0, 0]
    probe.probe_allocate(BELOW_LIMIT, 1)
    probe.probe_allocate(BELOW_LIMIT, 21 * MEBI)
    assert dispatch(probe, BELOW_LIMIT)["commits"] == 1


def test_set_buffer_alone_is_refused_because_it_tracks_no_hazard(probe):
    probe.probe_set_pipeline()
    probe.probe_set_buffer(SMALL, 0)
    assert b"must follow set_buffer" in probe.probe_dispatch()
