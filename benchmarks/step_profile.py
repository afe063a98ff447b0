"""Where the time of a step goes on CUDA, for one sequence of a 4-bit model."""

import argparse
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_sampler

from decode import PROMPT, decoding, filled, milliseconds
from mlx_fused._tools.bench.models import ways
from models import QUANTIZED, build
from profiling import busy_time, record

STEPS = 4

SAMPLERS = {
    "greedy": make_sampler(),
    "a temperature": make_sampler(0.7),
    "top-p and top-k too": make_sampler(0.7, top_p=0.8, top_k=20),
}

# Kernels whose names hold one of these words.
KINDS = {
    "stock's quantized products": ("qmv", "qmm"),
    "our products and experts": ("experts",),
    "any": ("",),
}


def timed(model: Any, seconds: list[float], *args: Any, **kwargs: Any) -> Any:
    start = time.perf_counter()
    result = model(*args, **kwargs)
    seconds.append(time.perf_counter() - start)
    return result


def wall_times(model: Any) -> Iterator[str]:
    for way in ("stock", "paged", "compiled"):
        ways()[way](model)
        building: list[float] = []
        steps = decoding(partial(timed, model, building), filled(model, [PROMPT]), 1)
        wall = milliseconds(steps.__next__)
        yield f"{way}: a step {wall:.2f} ms, building its graph {median(building) * 1e3:.2f}"
    for name, sampler in SAMPLERS.items():
        steps = generate_step(mx.arange(PROMPT), model, max_tokens=-1, sampler=sampler)
        wall = median(milliseconds(steps.__next__) for _ in range(3))
        yield f"compiled, in mlx-lm's loop, with {name}: a step {wall:.2f} ms"


def kernel_times(model: Any, way: str) -> str:
    ways()[way](model)
    steps = decoding(model, filled(model, [PROMPT]), 1)
    milliseconds(steps.__next__)
    kernels = record(lambda: [next(steps) for _ in range(STEPS)])
    busy = {
        kind: busy_time(one for one in kernels if any(word in one.name for word in words))
        for kind, words in KINDS.items()
    }
    cells = ", ".join(f"{kind} {own / STEPS / 1e3:.2f}" for kind, own in busy.items())
    return f"{way}: kernels run for: {cells}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=QUANTIZED)
    model = build(name := parser.parse_args().model)
    for line in wall_times(model):
        print(f"{name}, {line}", flush=True)
    for way in ("stock", "compiled"):
        print(f"{name}, {kernel_times(model, way)}", flush=True)


if __name__ == "__main__":
    main()
