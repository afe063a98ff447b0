"""Watches the launches that reach any back end."""

import ctypes
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import mlx.core as mx

from mlx_fused._extension import ext
from toolchain import MLX_ROOT, ROOT, cached_folder, run, source_digest


class Launch(NamedTuple):
    threadgroups: int
    waits_for: int


@cache
def library():
    def build(folder, final):
        flags = ["-std=c++20", "-DNDEBUG", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
        paths = [f"-I{ROOT}", f"-isystem{MLX_ROOT / 'include'}", f"-L{MLX_ROOT / 'lib'}"]
        source = ROOT / "tests/probe/backend.cpp"
        run("c++", *flags, *paths, source, "-lmlx", "-o", folder / "probe.so")

    digest = source_digest("tests/probe", "csrc/backend", "kernels/common")
    return str(cached_folder(f"probe-{digest}", build) / "probe.so")


def launches():
    """Those since the last call."""
    take = ctypes.CDLL(library()).probe_take_log
    take.restype = ctypes.c_char_p
    return [Launch(*map(int, line.split())) for line in take().splitlines()]


@contextmanager
def probing(mode=""):
    """Puts the probe in front of the default device's back end. backend.cpp has the modes."""
    on_gpu = mx.default_device() == mx.gpu
    inner = ext.backend_for(on_gpu)
    ext.set_backend(on_gpu, ext.load_backend(library(), mode, inner), "")
    launches()
    try:
        yield
    finally:
        ext.set_backend(on_gpu, inner, "")
