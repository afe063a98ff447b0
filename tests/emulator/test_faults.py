"""Each small kernel of faults.metal passes, and its faulty version is caught."""

import numpy as np
import pytest

from emulator.build import HERE
from emulator.standalone import Library, scratch

pytestmark = pytest.mark.xdist_group("emulator-faults")

X = np.arange(1, 65, dtype=np.float32)
SWAPPED, FIRST = X[np.arange(64) ^ 1], np.full(64, X[0])

BARRIER = "Not every thread reached the same barrier"
COLLECTIVE = "Not every lane reached the same SIMD-group collective"
ORDER = "depends on the order in which threads run"

# The right result, and the complaint about the faulty version.
FAULTS = {
    "barriers_in_two_branches": (X, BARRIER),
    "barrier_in_different_turns": (X, BARRIER),
    "return_before_barrier": (X, f"{BARRIER}: .* thread 40 has returned"),
    "flagless_barrier_in_a_branch": (X, BARRIER),
    "barrier_between_branches": (X, BARRIER),
    "shuffle_in_a_branch": (SWAPPED, f"{COLLECTIVE}: .* thread 63 has returned"),
    "shuffles_in_two_branches": (SWAPPED, COLLECTIVE),
    "shuffle_in_different_turns": (SWAPPED, COLLECTIVE),
    "shuffle_by_varying_mask": (SWAPPED, "must be the same for all"),
    "shuffle_from_no_lane": (SWAPPED, "a lane above 31"),
    "product_in_a_branch": (X, COLLECTIVE),
    "first_writes_late": (FIRST, ORDER),
    "last_writes_late": (FIRST, ORDER),
    "first_overwrites_early": (FIRST, ORDER),
    "last_overwrites_early": (FIRST, ORDER),
    "barrier_without_its_flag": (X[::-1], ORDER),
    "lanes_without_a_barrier": (SWAPPED, ORDER),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(HERE / "shaders/faults.metal", tmp_path_factory.mktemp("faults"))


def result(library, kernel, faulty):
    out = scratch(64)
    library.dispatch(kernel, [X, out, scratch(64)], 1, 64, {0: faulty}, {0: 256})
    return out


@pytest.mark.parametrize("kernel", FAULTS)
def test_fault_of_synchronization_is_an_error(library, kernel):
    expected, complaint = FAULTS[kernel]
    with pytest.raises(RuntimeError, match=complaint):
        result(library, kernel, True)
    assert np.array_equal(result(library, kernel, False), expected)


def test_wrong_lane_map_gives_a_wrong_product(library):
    square = (X.reshape(8, 8) @ X.reshape(8, 8)).ravel()
    assert np.array_equal(result(library, "square_of_a_tile", False), square)
    assert np.mean(result(library, "square_of_a_tile", True) != square) > 0.9


@pytest.mark.parametrize("memory", ["scratch", "threadgroup_variable", "accumulator"])
def test_unwritten_memory_makes_the_result_nan(library, memory):
    assert np.array_equal(result(library, f"unwritten_{memory}", False), X)
    assert np.isnan(result(library, f"unwritten_{memory}", True)[0])


@pytest.mark.parametrize("writer", [0, 1])
def test_missing_barrier_spoils_half_of_a_grid_too_large_to_run_twice(library, writer):
    for faulty in (False, True):
        out = scratch(256)
        library.dispatch("pass_to_partner", [out, np.uint32(writer)], 256, 2, {0: faulty})
        assert np.isnan(out).sum() == 128 * faulty


@pytest.mark.parametrize("writer", [0, 3])
def test_reading_what_another_threadgroup_writes_is_an_error(library, writer):
    out = scratch(4)
    with pytest.raises(RuntimeError, match=ORDER):
        library.dispatch(
            "pass_to_other_threadgroups", [scratch(4), np.uint32(writer)], 4, 1, {0: True}
        )
    library.dispatch("pass_to_other_threadgroups", [out, np.uint32(writer)], 4, 1, {0: False})
    assert out.tolist() == [1] * 4


def test_threads_may_store_to_the_same_place_and_any_of_them_wins(library):
    out = np.zeros(1, np.float32)
    library.dispatch("share_a_slot", [out], 1, 2)
    assert out[0] in (0, 1)
