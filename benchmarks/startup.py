"""What accelerate's check and tuning cost, and whether many starts make the same choices.

Each start is a process of its own. The weights are never evaluated, since neither reads them.
"""

import argparse
import multiprocessing
import time
from typing import Any

import mlx.core as mx

from mlx_fused import accelerate
from models import DENSE, QUANTIZED, lazy_model


def seconds(model: Any, **options: Any) -> float:
    begun = time.perf_counter()
    accelerate(model, **options)
    return time.perf_counter() - begun


def start(name: str, options: dict[str, Any]) -> list[Any]:
    return accelerate(lazy_model(name), **options).tuning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=[*DENSE, *QUANTIZED], default="Qwen3.5-35B-A3B")
    parser.add_argument("--kv-bits", type=int, choices=(4, 8))
    parser.add_argument("--starts", type=int, default=20)
    parser.add_argument("--together", type=int, default=1, help="starts that disturb one another")
    given = parser.parse_args()
    options = {"paged": True, "kv_bits": given.kv_bits}
    print(mx.device_info()["device_name"])
    model = lazy_model(given.model)
    seconds(model, **options)  # MLX compiles its own kernels in this one.
    untuned, tuned = (seconds(model, tune=tune, **options) for tune in (False, True))
    print(f"{untuned:.2f} s without tuning, {tuned:.2f} s with", flush=True)
    with multiprocessing.get_context("spawn").Pool(given.together, maxtasksperchild=1) as pool:
        starts = pool.starmap(start, [(given.model, options)] * given.starts, chunksize=1)
    for race in zip(*starts, strict=True):
        first, ratios = race[0], [one.ours / one.stock for one in race]
        name = ", ".join(filter(None, (first.kernel, first.cache, first.shape)))
        print(
            f"{name}: ours in {sum(one.choice == 'ours' for one in race)} of {len(race)} starts, "
            f"at {min(ratios):.2f} to {max(ratios):.2f} of stock's time"
        )


if __name__ == "__main__":
    main()
