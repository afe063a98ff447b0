"""Runs the Metal shaders and the real Metal back end on Linux. docs/emulator.md has the limits."""

import ctypes
import json
import runpy
import struct
import zlib
from contextlib import contextmanager

from mlx_fused._extension import ext
from toolchain import MLX_ROOT, ROOT, cached_folder, source_digest

from .build import HERE, build_library


def _build(folder, final, sanitize, faults):
    runpy.run_path(str(ROOT / "cmake/bundle_shaders.py"))["bundle"](ROOT, folder)
    shader = folder / "mlx_fused.metal"
    for right, wrong in faults:
        assert shader.read_text().count(right) == 1, right
        shader.write_text(shader.read_text().replace(right, wrong))
    build_library(
        shader,
        folder / "emulator.so",
        sanitize,
        sources=[HERE / "backend.cpp", *sorted(ROOT.glob("csrc/backend/metal*.cpp"))],
        host_options=[
            *(f"-I{path}" for path in (HERE / "mock", folder, ROOT)),
            f"-isystem{MLX_ROOT / 'include'}",
            f'-DEMULATED_FOLDER="{final}"',
        ],
        libraries=[MLX_ROOT / "lib/libmlx.so"],
    )


class Emulator:
    """Builds the emulator from the source tree, or finds it built.

    Each of `faults` is a text in the shaders, and what takes its place.
    """

    @staticmethod
    def build(sanitize=False, faults=()):
        digest = source_digest("kernels", "csrc/backend", "cmake", "tests/emulator")
        name = f"emulator-{'sanitized-' * sanitize}{digest}-{zlib.crc32(repr(faults).encode())}"
        return cached_folder(name, lambda folder, final: _build(folder, final, sanitize, faults))

    def __init__(self, sanitize=False, faults=()):
        self.folder = self.build(sanitize, faults)
        self.library = str(self.folder / "emulator.so")
        self.backend = self.load()
        self._native = ctypes.CDLL(self.library)
        self._native.emulator_take_log.restype = ctypes.c_char_p

    def load(self, metallib=""):
        """A new Metal back end, as in a package with this .metallib or with none."""
        return ext.load_backend(self.library, str(metallib))

    def metallib(self):
        """The bytes of a file that the mock takes for the compiled shaders."""
        source = (self.folder / "mlx_fused.metal").read_bytes()
        return struct.pack("<16sQ", b"MTLB", 24 + len(source)) + source

    @contextmanager
    def installed(self, backend=None):
        """CPU streams run on the emulated Metal back end inside the block."""
        self.start_afresh()
        previous = ext.backend_for(False)
        ext.set_backend(False, backend or self.backend, "")
        try:
            yield
        finally:
            ext.set_backend(False, previous, "")

    @contextmanager
    def spoiling(self, pipeline):
        """Inside the block, the pipeline of this name gets the last few of its results wrong."""
        self._native.emulator_spoil(pipeline.encode())
        try:
            yield
        finally:
            self._native.emulator_spoil(b"")

    def start_afresh(self):
        """Empties the log and the command buffer, and counts commits and lookups from zero."""
        self._native.emulator_start_afresh()

    def dispatches(self):
        """What has been dispatched since the last call."""
        return [json.loads(line) for line in self._native.emulator_take_log().splitlines()]
