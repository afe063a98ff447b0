"""Times a whole model through mlx-lm's own loops: stock, accelerated, paged and compiled."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..._integrations.mlx_lm import accelerate, restore
from ..._integrations.mlx_lm.startup import Timing

# Each takes a model, and prepares it.
Ways = Mapping[str, Callable[[Any], Any]]


def ways(*kv_bits: int) -> Ways:
    paged = partial(accelerate, paged=True)
    quantized = {f"paged, {bits}-bit": partial(paged, kv_bits=bits) for bits in kv_bits}
    usual: Ways = {"stock": restore, "accelerated": accelerate, "paged": paged}
    return {**usual, "compiled": partial(paged, compile=True), **quantized}


def ragged(longest: int, count: int) -> list[int]:
    """Lengths that rise in equal ratios, from 1/128 of the longest."""
    return [max(round(longest / 128 ** (i / (count - 1))), 2) for i in reversed(range(count))]


def can_batch(model: Any) -> bool:
    from mlx_lm.models.cache import make_prompt_cache

    caches = [
        one for cache in make_prompt_cache(model) for one in getattr(cache, "caches", [cache])
    ]
    return all(hasattr(cache, "merge") for cache in caches)


@dataclass(frozen=True)
class Result:
    workload: str
    way: str
    tokens_per_second: float  # Of all sequences together, once each has its first token.
    first_token_seconds: float  # Until each has one.
    peak_bytes: int  # With the weights.


def _prompt(length: int) -> list[int]:
    return [1 + index % 97 for index in range(length)]


def _steps(model: Any, lengths: Sequence[int]) -> Iterator[None]:
    """Yields whenever every sequence has got one more token. It never ends."""
    from mlx_lm.generate import BatchGenerator, generate_step

    if len(lengths) == 1:
        yield from (None for _ in generate_step(mx.array(_prompt(*lengths)), model, max_tokens=-1))
    generator = BatchGenerator(model, max_tokens=2**31, completion_batch_size=len(lengths))
    generator.insert([_prompt(length) for length in lengths])
    try:
        while True:
            if len(generator.next()[1]) == len(lengths):
                yield None
    finally:
        generator.close()


def run(model: Any, lengths: Sequence[int], tokens: int) -> tuple[float, float, int]:
    """The figures of a Result."""
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    steps = _steps(model, lengths)
    start = time.perf_counter()
    next(steps)
    first = time.perf_counter()
    for _ in range(tokens):
        next(steps)
    return (
        tokens * len(lengths) / (time.perf_counter() - first),
        first - start,
        mx.get_peak_memory(),
    )


def measure(
    model: Any,
    lengths: Sequence[int],
    ways: Ways,
    tokens: int,
    rounds: int,
    progress: Callable[[str], None],
) -> list[Result]:
    """The ways take turns, and the median counts. A first round, which compiles, does not."""
    span = f"{min(lengths)}-{max(lengths)}" if min(lengths) < max(lengths) else lengths[0]
    workload = f"{len(lengths)} x {span}"
    runs: dict[str, list[tuple[float, float, int]]] = {way: [] for way in ways}
    for turn in range(rounds + 1):
        for way, prepare in ways.items():
            progress(f"{workload}, {way}: {f'round {turn} of {rounds}' if turn else 'warming up'}")
            prepare(model)
            runs[way].append(run(model, lengths, tokens))
    return [
        Result(workload, way, *map(statistics.median_low, zip(*own[1:], strict=True)))
        for way, own in runs.items()
    ]


# Markdown, so that it can be pasted into an issue.
HEADER = (
    "| prompts        | way          | tokens/s | speed-up | first token, ms | peak memory, GB |\n"
    "| -------------- | ------------ | -------: | -------: | --------------: | --------------: |"
)


def launches(reports: Mapping[str, Any]) -> str:
    """Those of a decoding step. A compiled step has a paged one's, without their Python."""
    counts = {"stock": reports["accelerated"].launches.stock}
    counts |= {way: report.launches.ours for way, report in reports.items()}
    return "Launches of a step: " + ", ".join(f"{way} {count}" for way, count in counts.items())


def tuning(timings: Sequence[Timing]) -> str:
    """A table of what accelerate timed at start-up, if it timed anything."""
    lines = [
        f"| {one.kernel:<12} | {one.cache:<5} | {one.shape:<39} | {one.ours:>8.1f} "
        f"| {one.stock:>9.1f} | {one.choice:<5} |\n"
        for one in timings
    ]
    header = (
        f"\n| kernel       | cache | {'one layer':<39} | ours, us | stock, us | uses  |\n"
        f"| ------------ | ----- | {'-' * 39} | -------: | --------: | ----- |\n"
    )
    return header + "".join(lines) if lines else ""


def rows(results: Sequence[Result]) -> str:
    """Of one workload. The first is the baseline."""
    return "\n".join(
        f"| {one.workload:<14} | {one.way:<12} | {one.tokens_per_second:>8.1f} "
        f"| {one.tokens_per_second / results[0].tokens_per_second:>7.2f}x "
        f"| {one.first_token_seconds * 1e3:>15.1f} | {one.peak_bytes / 1e9:>15.3f} |"
        for one in results
    )


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figures: dict[str, Callable[[Result], float]] = {
        "tokens a second": lambda one: one.tokens_per_second,
        "first token, ms": lambda one: one.first_token_seconds * 1e3,
        "peak memory, GB": lambda one: one.peak_bytes / 1e9,
    }
    workloads = list(dict.fromkeys(one.workload for one in results))
    figure = Figure(figsize=(11, 2.4 * len(workloads)), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(len(workloads), len(figures), sharey=True, squeeze=False)
    for workload, row in zip(workloads, grid, strict=True):
        own = [one for one in reversed(results) if one.workload == workload]
        for (name, read), axes in zip(figures.items(), row, strict=True):
            axes.barh([one.way for one in own], [read(one) for one in own])
            axes.set_title(f"{workload}: {name}")
    figure.savefig(path, dpi=110)
