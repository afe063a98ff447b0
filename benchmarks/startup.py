"""What accelerate's check and tuning cost, and whether many starts make the same choices.

Each start is a process of its own. The weights are never evaluated, since neither reads them.
"""

import argparse
import multiprocessing
import statistics
import time
from collections import defaultdict
from typing import Any

import mlx.core as mx

from mlx_fused import accelerate
from models import DENSE, QUANTIZED, lazy_model

OPTIONS: dict[str, dict[str, Any]] = {
    "paged": {"paged": True},
    "paged, 4 bits": {"paged": True, "kv_bits": 4},
}


def seconds(model: Any, **options: Any) -> float:
    begun = time.perf_counter()
    accelerate(model, **options)
    return time.perf_counter() - begun


def start(names: list[str]) -> dict[str, tuple[list[Any], float, float]]:
    """The first call's timings, and then the seconds of a call without tuning and of one with."""
    results = {}
    for name in names:
        model = lazy_model(name)
        for way, options in OPTIONS.items():
            timings = accelerate(model, **options).tuning
            both = (seconds(model, tune=tune, **options) for tune in (False, True))
            results[f"{name}, {way}"] = timings, *both
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=[*DENSE, *QUANTIZED], default=["Qwen3-0.6B", "Llama-3-8B"]
    )
    parser.add_argument("--starts", type=int, default=20)
    parser.add_argument("--together", type=int, default=1, help="starts that disturb one another")
    options = parser.parse_args()
    print(mx.device_info()["device_name"])
    with multiprocessing.get_context("spawn").Pool(options.together, maxtasksperchild=1) as pool:
        starts = pool.map(start, [options.models] * options.starts, chunksize=1)
    for case in starts[0]:
        timings, untuned, tuned = zip(*(one[case] for one in starts), strict=True)
        check, whole = statistics.median(untuned), statistics.median(tuned)
        print(f"{case}: {check:.2f} s without tuning, {whole:.2f} s with, at most {max(tuned):.2f}")
        races = defaultdict(list)
        for one in (one for own in timings for one in own):
            races[f"{one.kernel}, {one.cache}"].append(one)
        for race, own in races.items():
            ratios, kept = [x.ours / x.stock for x in own], sum(x.choice == "ours" for x in own)
            print(
                f"  {race}: ours in {kept} of {len(own)} starts, "
                f"at {min(ratios):.2f} to {max(ratios):.2f} of stock's time"
            )


if __name__ == "__main__":
    main()
