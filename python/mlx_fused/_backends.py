"""Connects the extension to the GPU that MLX has, and lets checks force a way of running."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from . import _build
from ._extension import REBUILD, ext

_FOLDER = Path(__file__).parent


def _load_gpu_backend() -> ext.Backend:
    if mx.metal.is_available():
        shaders = _FOLDER / "mlx_fused.metallib" if _build.HAS_METALLIB else ""
        return ext.create_metal_backend(str(shaders))
    if not _build.HAS_CUDA:
        raise RuntimeError("it was built without CUDA, which needs the CUDA toolkit's nvcc")
    return ext.load_backend(str(_FOLDER / "libmlx_fused_cuda.so"), "")


def _connect_gpu() -> None:
    if not mx.metal.is_available() and not mx.cuda.is_available():
        return
    try:
        ext.set_backend(True, _load_gpu_backend(), "")
    except RuntimeError as error:
        # Only a call on the GPU has to fail: the CPU kernels are still there.
        why = f"[mlx_fused] There is no back end for this GPU: {error}. To mend it, {REBUILD}"
        ext.set_backend(True, None, why)


_connect_gpu()


def on_gpu() -> bool:
    return mx.default_device() == mx.Device(mx.gpu)


def default_backend() -> ext.Backend:
    """The back end of MLX's default device."""
    return ext.backend_for(on_gpu())


def register_library(path: str | os.PathLike[str]) -> None:
    """Use the Metal shaders in a ``.metallib`` from now on.

    The package's own shaders are registered for you, so this is needed only for a library that
    was built elsewhere or moved. It has to be built from the same version of mlx-fused.

    Raises:
        FileNotFoundError: There is no such file.
        RuntimeError: The file is damaged or from another version, or there is no Metal device.
            The shaders in use do not change.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"[register_library] path must be a str or a path, but got {type(path).__name__}."
        )
    file = Path(path).expanduser().absolute()
    if not file.is_file():
        raise FileNotFoundError(
            f"[register_library] path must name a .metallib file, but got {file}."
        )
    ext.backend_for(mx.is_available(mx.Device(mx.gpu))).register_library(str(file))


@dataclass(frozen=True)
class Variant:
    """One way of running the kernels. The defaults leave every choice to the plan."""

    instruction_set: str = ""
    split: bool = False
    heads_per_thread: int = 0
    cores: int = 0
    most_spans: int = 0
    most_workers: int = 0

    def __str__(self) -> str:
        path = self.instruction_set or ("split" if self.split else "fused")
        return f"{path}-{self.heads_per_thread}" if self.heads_per_thread else path

    @contextmanager
    def forced(self) -> Iterator[None]:
        """Applies to whatever any thread evaluates inside the block."""
        ext.use_instruction_set(self.instruction_set)
        ext.force_plans(
            cores=self.cores,
            split=self.split,
            heads_per_thread=self.heads_per_thread,
            most_spans=self.most_spans,
            most_workers=self.most_workers,
        )
        try:
            yield
        finally:
            ext.use_instruction_set("")
            ext.force_plans()


CPU_VARIANTS = tuple(Variant(name) for name in ext.instruction_sets())
GPU_VARIANTS = (Variant(), Variant(split=True, heads_per_thread=4))


def variants_of(backend: ext.Backend) -> tuple[Variant, ...]:
    return CPU_VARIANTS if backend.name == "cpu" else GPU_VARIANTS
