"""Compiles any Metal source, and dispatches its kernels on NumPy arrays."""

import ctypes
from pathlib import Path

import numpy as np

from toolchain import LLVM, require

from .build import build_library
from .translate import CLANG

CONSTANT_TYPES = {"bool": b"bool", "int32": b"int", "uint32": b"unsigned int", "float32": b"float"}


def scratch(shape, dtype=np.float32):
    """A new buffer with every bit set, which is NaN in each float format."""
    array = np.empty(shape, dtype)
    array.view(np.uint8).fill(0xFF)
    return array


def three(size):
    return [*np.atleast_1d(size), 1, 1][:3]


class Library:
    """A compiled .metal file. `options` go to the preprocessor, and `folder` must be unused."""

    def __init__(self, source, folder, options=(), sanitize=False):
        require(CLANG, how=LLVM)
        target = Path(folder, "shader.so")
        build_library(source, target, sanitize, options)
        self._native = ctypes.CDLL(str(target))
        self._native.emulator_dispatch.restype = ctypes.c_char_p

    def dispatch(self, kernel, buffers, threadgroups, threads, constants=None, memory=None):
        """Runs a kernel in place, and raises RuntimeError for a fault that the emulator finds.

        `buffers` has arrays or NumPy scalars, in a list or by index. `constants` has NumPy scalars
        or bools by index, and `memory` has the bytes of each threadgroup argument by index.
        """
        indexed = buffers.items() if isinstance(buffers, dict) else enumerate(buffers)
        arrays = {index: np.asarray(buffer) for index, buffer in indexed}
        if not all(array.flags.c_contiguous for array in arrays.values()):
            raise ValueError("Every buffer must be contiguous.")
        typed = [
            (index, CONSTANT_TYPES[np.asarray(value).dtype.name], np.asarray(value).tobytes())
            for index, value in (constants or {}).items()
        ]
        for index, kind, raw in typed:
            self._native.emulator_set_constant(index, kind, int.from_bytes(raw, "little"))
        for index, array in arrays.items():
            address, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
            self._native.emulator_set_buffer(index, address, size)
        for index, length in (memory or {}).items():
            self._native.emulator_set_threadgroup_length(index, ctypes.c_size_t(length))
        sizes = (ctypes.c_uint64 * 6)(*three(threadgroups), *three(threads))
        if error := self._native.emulator_dispatch(kernel.encode(), sizes):
            raise RuntimeError(error.decode())
