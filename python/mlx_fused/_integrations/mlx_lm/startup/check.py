"""Compares every variant of each kernel that a model will use with stock MLX."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import mlx.core as mx

from ...._backends import default_backend, on_gpu
from ..paged.store import Format
from .use import Storage, Use, error_of

# A few times what the kernels promise. Stock MLX may round the factors of a float32 product to
# 10 bits, so float32 is held no tighter than float16.
_TOLERANCE = {mx.bfloat16: 0.02, mx.float16: 0.004, mx.float32: 0.004}

_ADVICE = "Please run `mlx-fused selftest`, and put its output in a bug report."


def fault_of(use: Use) -> str | None:
    for ours, stock, plan, rounding in use.comparisons():
        try:
            with plan.forced():
                mx.eval(ours)
        except RuntimeError as error:  # As when a shader does not compile.
            return f"fails on this device ({str(error).splitlines()[0]})"
        errors = (error_of(*pair) for pair in zip(ours, stock, strict=True))
        if not all(error <= _TOLERANCE[use.dtype] + rounding for error in errors):
            return "disagrees with stock MLX on this device"
    return None


def is_needed() -> bool:
    """The CPU's kernels are those that the tests run, on any machine."""
    return on_gpu() or default_backend().name != "cpu"


def _faults(uses: Iterable[Use]) -> dict[str, str]:
    if not is_needed():
        return {}
    try:
        default_backend()
    except RuntimeError as error:
        kernels = "rope", "attention"
        return {kernel: f"the {kernel} kernel fails on this device ({error})" for kernel in kernels}
    faults: dict[str, str] = {}
    for use in uses:
        if use.kernel not in faults and (fault := fault_of(use)):
            faults[use.kernel] = f"the {use.kernel} kernel {fault}"
    return faults


def find_faults(uses: Iterable[Use]) -> dict[str, str]:
    """The reason to leave out each kernel that fails in any variant. It warns of them too."""
    faults = _faults(uses)
    for why in faults.values():
        text = f"[accelerate] {why[0].upper()}{why[1:]}, so it is left out. {_ADVICE}"
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    return faults


def require_format(uses: Iterable[Use], format: Format) -> None:
    """Raises unless the kernels of paged layers are right for pools of this format too."""
    quantized = [replace(use, storage=Storage(True, format)) for use in uses if use.storage.paged]
    for why in _faults(quantized).values():
        raise ValueError(f"[accelerate] kv_bits needs quantized pools, but {why}. {_ADVICE}")
