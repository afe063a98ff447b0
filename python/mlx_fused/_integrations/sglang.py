"""Gives SGLang's MLX back end our kernel, and keeps it from misusing the kernel.

install() imports nothing of SGLang, which is slow to import, may fail to, or may not be there yet.
SGLang has to fetch the kernel from sgl_kernel.metal before it can call it, so at the latest it is
checked and mended then.
"""

import ast
import importlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx

from .._extension import ext
from .._ops import rope_pool_fused

_SWITCH = "SGLANG_MLX_USE_CUSTOM_ROPE"
_AOT = "sglang.srt.hardware_backend.mlx.aot"
_ATTENTION = "sglang.srt.hardware_backend.mlx.kv_cache.attention_wrapper"
_RUNNER = "sglang.srt.hardware_backend.mlx.model_runner"

# The parameters that the mends rely on, as SGLang 1.0.1 has them. One more could bring slots by
# another route, so they must match exactly.
_LAYOUT = {
    (_AOT, "MlxAOTKernelContext.from_decode"): (
        "aot_kernels kv_pool req_ids req_pool_idx req_to_token_pool layer_caches"
    ),
    (_AOT, "MlxAOTRoPEContext"): "kernel kv_pool new_token_slots",
    (_ATTENTION, "MLXAttentionWrapper._rope_custom_aot"): (
        "queries keys values positions full_pool_idx rope_ctx"
    ),
    # Here SGLang writes a request's decoded K and V to the pool, which the kernel then need not.
    (_RUNNER, "MlxModelRunner.release_request_row"): "req_id owned_len",
}


def install() -> None:
    """Route ``sgl_kernel.metal.rope_pool_fused`` to this library, before SGLang loads a model.

    The rest of an installed ``sgl_kernel`` stays as it is. ``SGLANG_MLX_USE_CUSTOM_ROPE`` is turned
    on unless it is set already. Worker processes inherit that variable, and SGLang then loads this
    library in each of them as a plugin.

    In SGLang's decode steps the kernel only rotates, and SGLang writes the pool. A direct call
    writes as usual. If SGLang is not laid out as version 1.0.1 is, this warns, the switch is off,
    and SGLang does not get the kernel.
    """
    package = _import_or_create("sgl_kernel", is_package=True)
    metal = _import_or_create("sgl_kernel.metal", is_package=False)
    metal.__class__ = _GuardedModule
    # SGLang takes these two to mean that the native kernel has loaded.
    vars(metal).update(_metal=getattr(metal, "_metal", None) or ext, _IMPORT_ERROR=None)
    vars(metal).update(rope_pool_fused=rope_pool_fused)
    vars(package).update(metal=metal)
    installed = _AOT in sys.modules or _sglang_folders()
    if not installed or _check_layout():
        _mend_imported_modules()
        os.environ.setdefault(_SWITCH, "1")


def plugin() -> None:
    """The entry point that SGLang calls early in each of its processes."""
    if _switch_is_on():
        install()


def _switch_is_on() -> bool:
    return os.environ.get(_SWITCH, "").lower() in ("1", "true", "yes", "y", "on")


def _import_or_create(name: str, *, is_package: bool) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        # A package that is there but broken is not ours to hide. Its Metal module is replaced.
        if is_package and not (isinstance(error, ModuleNotFoundError) and error.name == name):
            raise ImportError(
                f"[sglang.install] {name} is installed, but does not import: {error}. "
                "Mend it or uninstall it."
            ) from error
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=is_package))
    return module


class _GuardedModule(ModuleType):
    """sgl_kernel.metal, from which SGLang's own code gets the kernel only once it is mended."""

    def __getattribute__(self, name: str) -> Any:
        if name == "rope_pool_fused":
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith("sglang."):
                if not _check_layout():
                    # SGLang answers this by using the model's own RoPE.
                    raise ImportError("[sglang.install] This SGLang is not laid out as expected.")
                importlib.import_module(_ATTENTION)
                _mend_imported_modules()
        return super().__getattribute__(name)


def _sglang_folders() -> list[Path]:
    """Where the package sglang is, or nothing if it is not installed."""
    if module := sys.modules.get("sglang"):
        folders = getattr(module, "__path__", None)
    else:
        folders = getattr(find_spec("sglang"), "submodule_search_locations", None)
    # Python also takes any other folder of that name for a package, such as a clone's root.
    marks = ("__init__.py", "srt")
    return [Path(at) for at in folders or () if any(Path(at, mark).exists() for mark in marks)]


def _parameters(module: str, name: str) -> list[str]:
    """Those of a method or a dataclass, read from the source if its module is not imported."""
    found: Any = sys.modules.get(module)
    if found:
        for part in name.split("."):
            found = getattr(found, part, None)
        return list(inspect.signature(found).parameters) if callable(found) else []

    files = (Path(at, *module.split(".")[1:]).with_suffix(".py") for at in _sglang_folders())
    found = ast.parse(next((file.read_bytes() for file in files if file.is_file()), b""))
    for part in name.split("."):
        found = next((node for node in found.body if getattr(node, "name", None) == part), None)
        if found is None:
            return []
    if isinstance(found, ast.ClassDef):
        return [ast.unparse(node.target) for node in found.body if isinstance(node, ast.AnnAssign)]
    return [node.arg for node in ast.walk(found.args) if isinstance(node, ast.arg)]


def _check_layout() -> bool:
    """Whether SGLang can be mended. If it cannot, turns the switch off and says why."""
    for (module, name), expected in _LAYOUT.items():
        found = [word for word in _parameters(module, name) if word not in ("self", "cls")]
        if found != expected.split():
            if _switch_is_on():
                os.environ[_SWITCH] = "0"
            warnings.warn(
                f"[sglang.install] This SGLang is not laid out as 1.0.1 is, so {_SWITCH} is off "
                f"and SGLang will use its own RoPE. Expected {module}.{name} with the parameters "
                f"{expected.split()}, but found {found or 'none'}.",
                RuntimeWarning,
                stacklevel=3,
            )
            return False
    return True


def _mend_imported_modules() -> None:
    if aot := sys.modules.get(_AOT):
        context = aot.MlxAOTKernelContext
        if not hasattr(context.from_decode, "_gives_no_slots"):
            context.from_decode = staticmethod(_without_slots(context.from_decode))
    if attention := sys.modules.get(_ATTENTION):
        layer = attention.MLXAttentionWrapper
        if not isinstance(inspect.getattr_static(layer, "_rope_custom_aot"), _LayerRotation):
            layer._rope_custom_aot = _LayerRotation(layer._rope_custom_aot)


def _without_slots(from_decode: Callable[..., Any]) -> Callable[..., Any]:
    """Hides the table of slots from a decode step, so that SGLang passes the kernel slots of -1.

    A chained step gets no slot, yet moves the request on. So it, and every later step, would look
    up what an earlier request left in the table: slots that may hold a cached prefix.
    """

    @wraps(from_decode)
    def mended(**arguments: Any) -> Any:
        return from_decode(**arguments | {"req_to_token_pool": None})

    vars(mended)["_gives_no_slots"] = True
    return mended


class _LayerRotation:
    """Replaces SGLang's static call of the kernel with one that knows which layer is calling.

    SGLang chooses the kernel for all layers from the attributes of the first one's RoPE. That
    misses dynamic NTK scaling, and later layers that have another base or no rotation.
    """

    def __init__(self, call_kernel: Callable[..., Any]) -> None:
        self.call_kernel = call_kernel

    def __get__(self, layer: Any, owner: type) -> Callable[..., Any]:
        return self.call_kernel if layer is None else partial(self.rotate, layer._inner.rope)

    def rotate(
        self,
        rope: Any,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        positions: mx.array,
        full_pool_idx: int,
        rope_ctx: Any,
    ) -> Any:
        import mlx.nn as nn

        kernel, pool = rope_ctx.kernel, rope_ctx.kv_pool.k_buffer[full_pool_idx]
        if (
            rope_ctx.new_token_slots is None
            and type(rope) is nn.RoPE
            and (rope.base, rope.scale, rope.traditional) == (kernel.base, 1, False)
            and rope.dims == queries.shape[-1]
            and queries.shape[1] == kernel.config["num_qo_heads"]
            and queries.dtype == keys.dtype == values.dtype == pool.dtype
        ):
            return self.call_kernel(queries, keys, values, positions, full_pool_idx, rope_ctx)
        return rope(queries, offset=positions), rope(keys, offset=positions)
