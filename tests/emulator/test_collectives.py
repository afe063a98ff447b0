"""The SIMD-group functions, against Apple's description of them."""

import numpy as np
import pytest

from emulator.build import HERE
from emulator.standalone import Library, scratch

pytestmark = pytest.mark.xdist_group("emulator-collectives")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(HERE / "shaders/collectives.metal", tmp_path_factory.mktemp("collectives"))


def expected_of_one_simdgroup(x):
    lane = np.arange(32)
    shuffles = [x[5 * lane % 32], x[lane ^ 9], [*x[3:], *x[-3:]], [*x[:3], *x[:-3]]]
    shuffles += [[*-x[-3:], *x[:-3]], x[7], x[0]]
    reductions = [x.sum(), x.max(), x.min(), x.cumsum(), x.cumsum() - x]
    return np.stack(np.broadcast_arrays(*shuffles, *reductions, any(x > 20), all(x > -20)), -1)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_each_simdgroup_shuffles_and_reduces_its_own_lanes(library, dtype):
    x = (np.random.default_rng(0).permuted(np.arange(64).reshape(2, 32), axis=1) - 32).astype(dtype)
    out = scratch((2, 32, 14), dtype)
    library.dispatch(dtype, [x, out], 1, 64)
    assert np.array_equal(out, [expected_of_one_simdgroup(lanes) for lanes in x])


def test_short_simdgroup_reduces_the_lanes_it_has_and_shuffles_nan_from_the_rest(library):
    x, out = np.arange(40, dtype=np.float32), np.zeros((40, 14), np.float32)
    library.dispatch("float32", [x, out], 1, 40)
    assert out[32, 7:10].tolist() == [x[32:].sum(), 39, 32]
    assert np.isnan(out[32:, 1]).all()


def test_tiles_load_multiply_and_store_with_strides_origins_and_transposes(library):
    x, out = np.random.default_rng(0).integers(-9, 9, (16, 24)).astype(np.float16), scratch((16, 8))
    library.dispatch("tiles", [x, out], 1, 32)
    expected = x[8:, 16:] @ x[1:9, 3:11].T + 2 * np.eye(8)
    assert np.array_equal(out, np.concatenate([expected, expected.T]))


def test_tile_needs_a_whole_simdgroup(library):
    with pytest.raises(RuntimeError, match="needs all 32 lanes"):
        library.dispatch("tiles", [scratch((16, 24), np.float16), scratch((16, 8))], 1, 16)


def test_lanes_must_load_a_tile_from_the_same_place(library):
    with pytest.raises(RuntimeError, match="must be the same for all"):
        library.dispatch("tile_from_many_places", [scratch(96)], 1, 32)
