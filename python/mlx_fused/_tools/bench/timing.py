"""Wall time per call, with graph building, in a chain of layers as a model has them."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..._backends import Variant, on_gpu

# Builds the graph of a whole chain, and returns what to evaluate.
Timed = Callable[[], Any]

_MOST_LAYERS = 32
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS_EACH = 5, 200, 0.1


@dataclass(frozen=True)
class Chain:
    """How many calls make a step, and how many sets of inputs they take turns with."""

    moved: int  # The bytes that one call has to read and write.

    @property
    def layers(self) -> int:
        return _MOST_LAYERS if on_gpu() else min(max((256 << 20) // self.moved, 4), _MOST_LAYERS)

    @property
    def sets(self) -> int:
        """Enough that a large case does not find its inputs in a cache."""
        return min(max((1 << 30) // self.moved, 2), self.layers)


@dataclass(frozen=True)
class Contest:
    chain: Chain
    fused: Timed
    stock: Mapping[str, Timed]  # Every way of writing it that could be the fastest.
    has_split_path: bool = False  # The op has several parts, which can be dispatched one by one.


def normal(*shape: int, dtype: mx.Dtype) -> mx.array:
    x = mx.random.normal(shape).astype(dtype)
    mx.eval(x)
    return x


def forced(step: Timed, variant: Variant) -> Timed:
    def run() -> Any:
        with variant.forced():
            mx.eval(step())
        return ()

    return run


def one_op(chain: Chain) -> Timed:
    """A single elementwise op over as many bytes: the floor for anything that runs through MLX."""
    first = normal(chain.moved // 8, dtype=mx.float32)

    def step() -> mx.array:
        x = first
        for _ in range(chain.layers):
            x = mx.negative(x)
        return x

    return step


def microseconds(steps: Mapping[str, Timed], layers: int) -> dict[str, float]:
    """The median time per layer of each step. They take turns, so that drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(_MOST_ROUNDS // _FEWEST_ROUNDS):
        for name, step in steps.items():
            if len(times[name]) >= _FEWEST_ROUNDS and sum(times[name]) > _SECONDS_EACH:
                continue
            # The first run of each turn compiles, or refills the allocator's cache.
            mx.eval(step())
            for _ in range(_FEWEST_ROUNDS):
                start = time.perf_counter()
                mx.eval(step())
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own) * 1e6 / layers for name, own in times.items()}


def streaming_rate() -> float:
    """GB/s, read and written: of a large elementwise op on a GPU, or of memcpy on the CPU."""
    if on_gpu():
        chain = Chain(2 << 30)
        return chain.moved / microseconds({"": one_op(chain)}, chain.layers)[""] / 1e3
    source = bytearray(b"\x01") * (128 << 20)
    target = memoryview(bytearray(source))

    def copy() -> tuple[()]:
        target[:] = source
        return ()

    return 2 * len(source) / microseconds({"": copy}, 1)[""] / 1e3
