"""The one list of cases, against the float64 oracle, on every back end and path."""

import pytest

from mlx_fused._tools.verify.arrays import DTYPES
from mlx_fused._tools.verify.cases import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.op}: {case.name}")
def test_case_matches_the_oracle(path, case):
    for dtype in DTYPES.values():
        case.check(dtype)  # Raises Mismatch.
