"""How a dispatch's grid, constants, buffers and threadgroup memory reach a kernel."""

import numpy as np
import pytest

from emulator.build import HERE, sanitizer_environment
from emulator.standalone import Library, scratch
from toolchain import python

pytestmark = pytest.mark.xdist_group("emulator-arguments")

SOURCE = HERE / "shaders/arguments.metal"
BIAS, NO_BIAS = np.uint32(1 << 23), np.uint32(~(1 << 23) & 0xFFFFFFFF)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(SOURCE, tmp_path_factory.mktemp("arguments"))


def test_each_thread_of_a_3d_grid_knows_where_it_is(library):
    groups, threads = (2, 3, 4), (5, 4, 3)
    out = scratch((12, 12, 10, 12), np.uint32)
    library.dispatch("positions", [out], groups, threads)
    z, y, x = np.indices(out.shape[:3])
    index = (z % 3 * 4 + y % 4) * 5 + x % 5
    expected = [x // 5, y // 4, z // 3, 24, x % 5, y % 4, z % 3, 60]
    expected += [index, index % 32, index // 32, 2]
    assert np.array_equal(out, np.stack(np.broadcast_arrays(*expected), -1))


def test_position_may_have_two_components(library):
    out = scratch((6, 4, 2), np.uint32)
    library.dispatch("plane", [out], (2, 2), (2, 3))
    assert np.array_equal(out, np.stack(np.indices((6, 4))[::-1], -1))


def test_buffer_without_an_index_takes_the_first_that_is_free(library):
    out = scratch(1, np.uint32)
    library.dispatch("numbered_in_order", [np.uint32(3), out, np.uint32(4)], 1, 64)
    assert out[0] == 34


def test_kernel_gets_no_more_threads_than_it_declares(library):
    with pytest.raises(RuntimeError, match="More than 64 threads"):
        library.dispatch("numbered_in_order", [], 1, 65)


def test_absent_arguments_need_not_be_bound(library):
    out = scratch(2)
    library.dispatch("optional", [out], 1, 1, {0: NO_BIAS, 1: False})
    assert out.tolist() == [0, 0]


def test_present_arguments_arrive_and_threadgroup_memory_starts_as_nan(library):
    out = np.zeros(2, np.float32)
    library.dispatch("optional", [out, np.float32(3)], 1, 1, {0: BIAS, 1: True}, {0: 16})
    np.testing.assert_array_equal(out, [3, np.nan])


@pytest.mark.parametrize(
    ("constants", "memory", "complaint"),
    [
        ({0: BIAS, 1: False}, {}, "Buffer 1 is not bound"),
        ({0: NO_BIAS, 1: True}, {}, "length of threadgroup memory 0 is not set"),
        ({0: NO_BIAS, 1: True}, {0: 24}, "multiple of 16"),
        ({1: False}, {}, "constant 0 is unset"),
        ({0: np.int32(0), 1: False}, {}, "is not unsigned int"),
    ],
)
def test_incomplete_dispatch_is_refused(library, constants, memory, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        library.dispatch("optional", [scratch(2)], 1, 1, constants, memory)


def test_limit_on_threadgroup_memory_covers_what_is_declared_and_what_is_set(library):
    buffers = [scratch(1), np.uint32(0)]
    library.dispatch("read_memory", buffers, 1, 1, memory={0: 16384 - 32})
    with pytest.raises(RuntimeError, match="More than 16 KiB"):
        library.dispatch("read_memory", buffers, 1, 1, memory={0: 16384 - 16})


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        (
            "'unguarded', [out, out], 1, 1, {0: np.uint32(1 << 23)}",
            "'unguarded', [out, out], 1, 1, {0: np.uint32(0)}",
            "SEGV",
        ),
        (
            "'read_memory', [out, np.uint32(3)], 1, 1, memory={0: 16}",
            "'read_memory', [out, np.uint32(4)], 1, 1, memory={0: 16}",
            "heap-buffer-overflow",
        ),
    ],
    ids=["absent buffer", "past threadgroup memory"],
)
def test_access_to_memory_that_a_kernel_lacks_ends_the_process(
    library, tmp_path, right, wrong, report
):
    code = f"""
import sys
import numpy as np
from emulator.standalone import Library, scratch
library, out = Library(sys.argv[1], sys.argv[2], sanitize=True), scratch(1)
library.dispatch({right})
print("the right one", "passed", flush=True)
library.dispatch({wrong})
"""
    with pytest.raises(RuntimeError, match=f"(?s)the right one passed.*AddressSanitizer: {report}"):
        python(code, SOURCE, tmp_path, env=sanitizer_environment())
