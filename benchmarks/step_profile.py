"""Where the time of a step goes on CUDA, for one sequence of a 4-bit model."""

import argparse
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

from decode import PROMPT, decoding, filled, milliseconds
from mlx_fused._tools.bench.models import ways
from models import QUANTIZED, build
from profiling import busy_time, record

STEPS = 4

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


def profile(model: Any) -> Iterator[str]:
    for way in ("stock", "paged", "compiled"):
        ways()[way](model)
        building: list[float] = []
        steps = decoding(partial(timed, model, building), filled(model, [PROMPT]), 1)
        wall = milliseconds(steps.__next__)
        yield f"{way}: a step {wall:.2f} ms, building its graph {median(building) * 1e3:.2f}"
    kernels = record(lambda: [next(steps) for _ in range(STEPS)])
    busy = {
        kind: busy_time(one for one in kernels if any(word in one.name for word in words))
        for kind, words in KINDS.items()
    }
    cells = ", ".join(f"{kind} {own / STEPS / 1e3:.2f}" for kind, own in busy.items())
    yield f"in a compiled step, kernels run for: {cells}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=QUANTIZED)
    name = parser.parse_args().model
    for line in profile(build(name)):
        print(f"{name}, {line}", flush=True)


if __name__ == "__main__":
    main()
