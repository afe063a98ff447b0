"""The facts that a bug report needs."""

import platform
import sys
from importlib import metadata

import mlx.core as mx

from .. import _build
from .._backends import default_backend
from .._extension import INSTALLED_MLX, ext


def _version_of(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def collect() -> tuple[dict[str, str], bool]:
    """The facts, and whether the default device's kernels loaded."""
    system = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system()
    device = mx.default_device()
    facts = {
        "mlx-fused": f"{_build.VERSION} (nanobind {_build.NANOBIND_VERSION})",
        "mlx": INSTALLED_MLX,
        "mlx-lm": _version_of("mlx-lm"),
        "python": platform.python_version(),
        "system": f"{system}, {platform.machine()}",
        "device": str(mx.device_info(device).get("device_name", device)),
        "instruction set": ext.instruction_sets()[0],
    }
    try:
        backend = default_backend()
        facts["back end"] = backend.name
        facts["shaders" if "metal" in backend.name else "kernels"] = backend.describe()
    except RuntimeError as error:
        return facts | {"fault": str(error)}, False
    return facts, True


def as_text(facts: dict[str, str]) -> str:
    return "\n".join(f"{name + ':':<17}{value}" for name, value in facts.items())
