"""Where the time of a replayed step goes on CUDA, for one sequence of a 4-bit model."""

import argparse
from typing import Any

from decode import PROMPT, decoding, filled, milliseconds
from mlx_fused import accelerate
from models import QUANTIZED, build
from profiling import busy_time, record

STEPS = 4

# Kernels whose names hold one of these words.
KINDS = {"stock's quantized products": ("qmv", "qmm"), "ours": ("mlx_fused",), "any": ("",)}


def profile(model: Any) -> str:
    accelerate(model, paged=True, compile=True)
    steps = decoding(model, filled(model, [PROMPT]), 1)
    wall = milliseconds(steps.__next__)
    kernels = record(lambda: [next(steps) for _ in range(STEPS)])
    busy = {
        kind: busy_time(one for one in kernels if any(word in one.name for word in words))
        for kind, words in KINDS.items()
    }
    cells = ", ".join(f"{kind} {time / STEPS / 1e3:.2f}" for kind, time in busy.items())
    return f"a step {wall:.2f} ms; kernels run for: {cells}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=QUANTIZED)
    name = parser.parse_args().model
    print(f"{name}: {profile(build(name))}")


if __name__ == "__main__":
    main()
