"""Makes SGLang's MLX back end use this library."""

import importlib as _importlib
import os as _os
import sys as _sys
from importlib.machinery import ModuleSpec as _ModuleSpec
from importlib.util import module_from_spec as _module_from_spec
from types import ModuleType as _ModuleType

from ._extension import ext as _ext
from ._ops import rope_pool_fused as _rope_pool_fused

__all__ = ["install"]

_SWITCH = "SGLANG_MLX_USE_CUSTOM_ROPE"


def _import_or_create(name: str, *, is_package: bool) -> _ModuleType:
    try:
        return _importlib.import_module(name)
    except ImportError as error:
        # A package that is there but broken is not ours to hide. Its Metal module is replaced.
        if is_package and not (isinstance(error, ModuleNotFoundError) and error.name == name):
            raise ImportError(
                f"[sglang.install] {name} is installed, but does not import: {error}. "
                "Mend it or uninstall it."
            ) from error
    module = _sys.modules[name] = _module_from_spec(_ModuleSpec(name, None, is_package=is_package))
    return module


def install() -> None:
    """Route ``sgl_kernel.metal.rope_pool_fused`` to this library, before SGLang loads a model.

    The rest of an installed ``sgl_kernel`` stays as it is. ``SGLANG_MLX_USE_CUSTOM_ROPE`` is turned
    on unless it is set already. Worker processes inherit that variable, and SGLang then loads this
    library in each of them as a plugin.
    """
    package = _import_or_create("sgl_kernel", is_package=True)
    metal = _import_or_create("sgl_kernel.metal", is_package=False)
    # SGLang takes these two to mean that the native kernel has loaded.
    vars(metal).update(_metal=getattr(metal, "_metal", None) or _ext, _IMPORT_ERROR=None)
    vars(metal).update(rope_pool_fused=_rope_pool_fused)
    vars(package).update(metal=metal)
    _os.environ.setdefault(_SWITCH, "1")


def _plugin() -> None:
    """The entry point that SGLang calls early in each of its processes."""
    if _os.environ.get(_SWITCH, "").lower() in ("1", "true", "yes", "y", "on"):
        install()
