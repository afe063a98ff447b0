"""Loads the native extension, once MLX is known to be the one that it was built against.

MLX's C++ interface changes between patch releases, and a mismatch can crash the process.
"""

import sys

from ._mlx_versions import NANOBIND_OF, VARIABLE


def _rebuild_for(mlx: str) -> str:
    return (
        "run this in the source folder of mlx-fused: "
        f"{VARIABLE}={mlx} pip install --force-reinstall --no-deps --no-cache-dir ."
    )


try:
    from ._build import MLX_VERSION, NANOBIND_VERSION
except ImportError as error:
    raise ImportError(
        "mlx_fused was imported from a source tree that has not been built. To mend it, run this "
        "in the source folder: pip install --force-reinstall --no-deps --no-cache-dir ."
    ) from error

REBUILD = _rebuild_for(MLX_VERSION)

if sys.platform == "darwin":
    _INSTALL_MLX = f"run: pip install 'mlx=={MLX_VERSION}'"
else:
    _INSTALL_MLX = (
        f"run: pip install 'mlx[cpu]=={MLX_VERSION}' "
        f"(or 'mlx[cuda13]=={MLX_VERSION}' for an NVIDIA GPU)"
    )

try:
    import mlx.core as mx
except ImportError as error:
    raise ImportError(
        f"mlx-fused needs MLX {MLX_VERSION} with a back end, but MLX did not load: {error}. "
        f"To mend it, {_INSTALL_MLX}"
    ) from error

INSTALLED_MLX: str = getattr(mx, "__version__", "of unknown version")
if INSTALLED_MLX != MLX_VERSION:
    _OTHERWISE = (
        f"To keep MLX {INSTALLED_MLX}, {_rebuild_for(INSTALLED_MLX)}"
        if INSTALLED_MLX in NANOBIND_OF
        else f"mlx-fused can be built only against MLX {', '.join(NANOBIND_OF)}."
    )
    raise ImportError(
        f"mlx-fused was built against MLX {MLX_VERSION}, but MLX {INSTALLED_MLX} is installed.\n"
        f"{_OTHERWISE}\nTo change to MLX {MLX_VERSION}, {_INSTALL_MLX}"
    )

try:
    from . import _ext as ext
except ImportError as error:
    raise ImportError(
        f"The extension of mlx-fused did not load: {error}. To mend it, {REBUILD}"
    ) from error

if not ext.shares_mlx_types:
    raise ImportError(
        f"mlx-fused was built with nanobind {NANOBIND_VERSION}, which cannot exchange arrays with "
        f"this build of MLX {INSTALLED_MLX}; the published one needs nanobind "
        f"{NANOBIND_OF.get(MLX_VERSION, 'of another version')}. "
        f"To mend it, {_INSTALL_MLX}, with --force-reinstall; then {REBUILD}"
    )

__all__ = ["INSTALLED_MLX", "REBUILD", "ext"]
