"""Runs contests, and shows the results as a table or a plot."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx

from ..._backends import Variant, on_gpu
from ..families import gathered
from .timing import Contest, forced, microseconds, one_op

CONTESTS: dict[str, Callable[[int], Contest]] = gathered("contests", "CONTESTS")
_MOST_TOKENS: dict[str, int] = gathered("contests", "MOST_TOKENS")


def usual_sizes(op: str) -> list[int]:
    if most := _MOST_TOKENS.get(op):
        return [1, 8, most] if on_gpu() else [1, 8]
    return [1, 8, 64, 512, 4096] if on_gpu() else [1, 64, 512]


@dataclass(frozen=True)
class Result:
    """Times are microseconds per call."""

    op: str
    tokens: int
    moved_bytes: int
    fused: float
    split: float | None
    one_op: float
    stock: dict[str, float]

    @property
    def best_stock(self) -> str:
        return min(self.stock, key=self.stock.__getitem__)

    @property
    def speedup(self) -> float:
        return self.stock[self.best_stock] / self.fused

    @property
    def gigabytes_per_second(self) -> float:
        return self.moved_bytes / self.fused / 1e3


def measure(op: str, tokens: int, choices: Variant) -> Result:
    contest = CONTESTS[op](tokens)
    steps = {"fused": contest.fused, "one op": one_op(contest.chain), **contest.stock}
    if choices != Variant():
        steps["fused"] = forced(contest.fused, choices)
    if on_gpu() and contest.has_split_path:
        steps["split"] = forced(contest.fused, replace(choices, split=True))
    times, moved = microseconds(steps, contest.chain.layers), contest.chain.moved
    del contest, steps
    mx.clear_cache()
    fused, split, floor = times.pop("fused"), times.pop("split", None), times.pop("one op")
    return Result(op, tokens, moved, fused, split, floor, times)


HEADER = (
    f"{'op':<22}{'tokens':>7}{'fused us':>10}{'split us':>10}{'1 op us':>10}{'stock us':>11}"
    f"{'speed-up':>9}{'GB/s':>8}  fastest stock"
)


def row(result: Result) -> str:
    split = "-" if result.split is None else f"{result.split:.1f}"
    return (
        f"{result.op:<22}{result.tokens:>7}{result.fused:>10.1f}{split:>10}{result.one_op:>10.1f}"
        f"{result.stock[result.best_stock]:>11.1f}{result.speedup:>8.2f}x"
        f"{result.gigabytes_per_second:>8.1f}  {result.best_stock}"
    )


def _by_op(results: Iterable[Result]) -> dict[str, list[Result]]:
    grouped: dict[str, list[Result]] = {}
    for result in results:
        grouped.setdefault(result.op, []).append(result)
    return grouped


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="tokens", ylabel="speed-up over stock MLX")
    for op, own in _by_op(results).items():
        axes.semilogx([r.tokens for r in own], [r.speedup for r in own], marker="o", label=op)
    axes.axhline(1, color="gray", linewidth=1)
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110)
