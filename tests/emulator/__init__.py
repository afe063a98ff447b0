"""Runs the Metal shaders and the real Metal back end on Linux. docs/backends.md has the limits."""

import ctypes
import json
import runpy
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from mlx_fused._extension import ext
from toolchain import MLX_ROOT, ROOT, cached_folder, run, source_digest

from .translate import CLANG, OPENCL, translate

HERE = Path(__file__).parent
SANITIZERS = [
    "-fsanitize=address,alignment,array-bounds,shift,signed-integer-overflow",
    "-fno-sanitize-recover=all",
    "-shared-libsan",
]


def _build(folder, final, sanitize):
    runpy.run_path(str(ROOT / "cmake/bundle_shaders.py"))["bundle"](ROOT, folder)
    shader = translate(folder / "mlx_fused.metal", folder)
    common = ["-O1", "-g1", "-fPIC", *(SANITIZERS if sanitize else [])]
    host = [
        *("-std=c++20", "-DNDEBUG", "-Wall", "-Wextra", "-Werror"),
        *(f"-I{path}" for path in (HERE / "mock", HERE, folder, ROOT)),
        f"-isystem{MLX_ROOT / 'include'}",
        f'-DEMULATED_SOURCE="{final / "mlx_fused.metal"}"',
    ]
    sources = {
        shader: [*OPENCL, "-w"],
        HERE / "runtime.cpp": host,
        HERE / "backend.cpp": host,
        ROOT / "csrc/backend/metal.cpp": host,
    }

    def compile_one(source):
        target = folder / f"{source.stem}.o"
        run(CLANG, *sources[source], *common, "-c", source, "-o", target)
        return target

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, sources))
    # compiler-rt has the conversions to bfloat that libgcc 12 lacks.
    link = ["-shared", "-Wl,-Bsymbolic", "--rtlib=compiler-rt", "--unwindlib=libgcc"]
    run(CLANG, *common, *objects, *link, MLX_ROOT / "lib/libmlx.so", "-o", folder / "emulator.so")


class Emulator:
    """Builds the emulator from the source tree, or finds it built."""

    @staticmethod
    def build(sanitize=False):
        digest = source_digest("kernels", "csrc/backend", "cmake", "tests/emulator")
        name = f"emulator-{'sanitized-' * sanitize}{digest}"
        return cached_folder(name, lambda folder, final: _build(folder, final, sanitize))

    def __init__(self, sanitize=False):
        self.folder = self.build(sanitize)
        self.library = str(self.folder / "emulator.so")
        self.backend = self.load()
        self._take_log = ctypes.CDLL(self.library).emulator_take_log
        self._take_log.restype = ctypes.c_char_p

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
        self.dispatches()
        previous = ext.backend_for(False)
        ext.set_backend(False, backend or self.backend, "")
        try:
            yield
        finally:
            ext.set_backend(False, previous, "")

    def dispatches(self):
        """What has been dispatched since the last call."""
        return [json.loads(line) for line in self._take_log().splitlines()]
