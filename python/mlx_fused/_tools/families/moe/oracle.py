"""What the epilogue should give, in NumPy and float64."""

import numpy as np

from ...verify.oracle import Floats


def silu_mul(gate: Floats, up: Floats) -> Floats:
    product: Floats = gate * np.exp(-np.logaddexp(0, -gate)) * up
    return product


def weighted_sum(experts: Floats, weights: Floats, residual: Floats) -> tuple[Floats, Floats]:
    """The sum, and the sum of its terms' magnitudes."""
    terms = experts * weights[..., None]
    return residual + terms.sum(-2), np.abs(residual) + np.abs(terms).sum(-2)
