"""What the experts should give, in NumPy and float64."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...verify.oracle import Floats, Ints, sigmoid

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def pack(codes: Ints, bits: int) -> NDArray[np.uint32]:
    """Each row as one stream of bits, lowest first."""
    stream = (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8)
    row_bytes = np.packbits(stream.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")
    return row_bytes.view("<u4")


def fp4(codes: Ints) -> Floats:
    return np.concatenate([_E2M1, -_E2M1])[codes]


def fp8(codes: Ints) -> Floats:
    exponent, mantissa = codes >> 3 & 15, codes & 7
    magnitude: Floats = np.ldexp(mantissa / 8 + (exponent > 0), np.maximum(exponent, 1) - 7)
    magnitude[codes >= 128] *= -1
    return magnitude


class Linear(NamedTuple):
    weight: Floats
    bias: Floats
    terms: Floats  # The magnitudes that a weight is the sum of.

    def expert(self, index: int) -> "Linear":
        return Linear(*(x[index] for x in self))

    def apply(self, x: Floats) -> tuple[Floats, Floats]:
        """The result, and the sum of its terms' magnitudes."""
        return self.weight @ x + self.bias, self.terms @ np.abs(x) + np.abs(self.bias)


def _activate(name: str, limit: float | None, gate: Floats, up: Floats | None) -> Floats:
    limit = limit or (7 if name == "swiglu_oai" else np.inf)
    g = np.minimum(gate, limit)
    value: Floats = {
        "silu": g * sigmoid(g),
        "gelu_approx": g / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))),
        "relu2": np.maximum(g, 0) ** 2,
        "swiglu_oai": g * sigmoid(1.702 * g),
    }[name]
    return value if up is None else value * (np.clip(up, -limit, limit) + (name == "swiglu_oai"))


def expert(
    x: Floats, gate: Linear | None, up: Linear, down: Linear, name: str, limit: float | None
) -> tuple[Floats, Floats]:
    """One token's result, and a scale for its error: what each sum's terms would move it by."""
    (g, g_terms), (u, u_terms) = (gate or up).apply(x), up.apply(x)
    hidden = _activate(name, limit, g, u if gate else None)
    slope = 2 * np.abs(g) if name == "relu2" else 1.2
    value = np.abs(_activate(name, limit, g, None))
    moved = g_terms * slope * (np.abs(u) + 1) + u_terms * value if gate else g_terms * slope
    y, terms = down.apply(hidden)
    return y, terms + np.sqrt(down.weight**2 @ moved**2)
