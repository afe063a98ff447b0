"""When each kernel ran on CUDA, as PyTorch's profiler records it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import mlx.core as mx


class Kernel(NamedTuple):
    start: float  # In microseconds.
    end: float
    name: str


def record(run: Callable[[], object]) -> list[Kernel]:
    """Launches stay slower afterwards, so take any wall times first."""
    from torch.profiler import ProfilerActivity, profile

    mx.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        run()
        mx.synchronize()
    events = recording.profiler.kineto_results.events()
    first = min(event.start_ns() for event in events)
    return sorted(
        Kernel((event.start_ns() - first) / 1e3, (event.end_ns() - first) / 1e3, event.name())
        for event in events
        if event.device_type().name == "CUDA"
    )


def busy_time(kernels: Iterable[Kernel]) -> float:
    """The microseconds in which at least one runs. They come in the order of their starts."""
    total = reached = 0.0
    for start, end, _ in kernels:
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
