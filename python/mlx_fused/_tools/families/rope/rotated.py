"""Checks rotated heads against the oracle."""

import mlx.core as mx
import numpy as np

from ...._ops.rotary import Rotary
from ...verify.arrays import Bits, check_bits, check_close, decode
from ...verify.oracle import Floats, Ints, rms_norm
from .oracle import RotarySpec, rotate

# The promised error before rounding, as a share of the pair's length. The norm adds its own.
ROTATION_ERROR = 1e-6
NORM_ERROR = 5e-7
NORM_EPS = 1e-5


def make_rotary(rotation: RotarySpec) -> Rotary:
    if rotation.table is not None:
        angles = rotation.angles(np.arange(rotation.table))
        cos, sin = (mx.array(f(angles).astype(np.float32)) for f in (np.cos, np.sin))
        return Rotary.from_tables(cos, sin, traditional=rotation.traditional)
    return Rotary(
        rotation.dims,
        base=rotation.base if rotation.freqs is None else None,
        freqs=rotation.freqs,
        traditional=rotation.traditional,
        scale=rotation.scale,
        mscale=rotation.mscale,
        start=rotation.start,
        axes=rotation.axes,
    )


def check_rotated(
    name: str,
    got: Bits,
    source: Bits,
    dtype: mx.Dtype,
    positions: Ints,
    rotation: RotarySpec,
    norm: Floats | None = None,
) -> None:
    x = decode(source, dtype)
    if norm is not None:
        x = rms_norm(x, norm, NORM_EPS)
    with np.errstate(invalid="ignore"):  # Some cases pass signalling NaNs through.
        exact, lengths = rotate(x, positions, rotation)
        error = lengths * (ROTATION_ERROR + (0 if norm is None else NORM_ERROR))
    check_close(name, got, dtype, exact, error)
    if norm is None:
        passed = np.ones(x.shape[-1], bool)
        passed[rotation.start : rotation.start + rotation.dims] = False
        check_bits(f"the part of {name} that is not rotated", got[..., passed], source[..., passed])
