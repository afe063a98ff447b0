"""Builds and drives replay.cu, which times the CUDA kernels without MLX's host work."""

import ctypes
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_fused._extension import ext

ROOT = Path(__file__).resolve().parents[1]
LIBRARY = ROOT / "build" / "libreplay.so"


def build(architecture: str = "native") -> None:
    mlx = Path(mx.__file__).parent
    sources = ["benchmarks/replay.cu", Path(ext.__file__).with_name("libmlx_fused_cuda.so")]
    flags = ["-std=c++20", "-O3", "-DNDEBUG", f"-arch={architecture}", "-shared"]
    linking = ["-Xcompiler=-fPIC", f"-L{mlx}/lib", "-lmlx", "-lcuda"]
    LIBRARY.parent.mkdir(exist_ok=True)
    command = ["nvcc", *flags, "-I.", f"-isystem={mlx}/include", *sources, *linking, "-o", LIBRARY]
    subprocess.run(command, cwd=ROOT, check=True)


class KernelTimer:
    def __init__(self, library: Path = LIBRARY) -> None:
        self._recorder = ext.load_backend(str(library), "", ext.backend_for(True))
        self._replay = ctypes.CDLL(str(library)).replay
        self._replay.restype = ctypes.c_double

    def microseconds(self, calls: list[Callable[[], Any]], *, empty: bool = False) -> float:
        """Device time per call, when the calls run one after another."""
        real = ext.backend_for(True)
        ext.set_backend(True, self._recorder, "")
        try:
            results = [call() for call in calls]
            mx.eval(results)
        finally:
            ext.set_backend(True, real, "")
        total = self._replay(empty)
        if total < 0:
            raise RuntimeError("CUDA reported an error during the replay")
        return total / len(calls)


def torch_microseconds(calls: list[Callable[[], Any]]) -> float:
    """The same for a peer's calls, which PyTorch records."""
    import torch

    calls[0]()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    times = []
    for _ in range(21):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times) * 1e3 / len(calls)
