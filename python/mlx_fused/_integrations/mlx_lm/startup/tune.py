"""Times each kernel against what would run in its place."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median
from typing import Literal

import mlx.core as mx

from ...._backends import on_gpu
from .use import Race, Use

# Ours is left out only if even its best round takes this many times as long as stock's median one.
# One that has to win is left out unless that holds the other way round.
_CLEARLY_SLOWER = 1.25

# A race that ours seems to lose goes on beyond the usual rounds, in case that was noise.
_USUAL_ROUNDS, _MOST_ROUNDS = 7, 30

# After this many seconds, a race that ours loses by this factor ends at once.
_PATIENCE, _HOPELESS = 0.2, 10


@dataclass(frozen=True)
class Timing:
    """The median microseconds for one layer of a decoding step, with the building of its graph."""

    kernel: str
    cache: str
    shape: str
    ours: float
    stock: float
    choice: Literal["ours", "stock"]

    def __str__(self) -> str:
        return (
            f"{self.kernel}, {self.cache and f'{self.cache} cache, '}{self.shape}: "
            f"ours {self.ours:.1f} us, stock {self.stock:.1f} us; uses {self.choice}"
        )


def _seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    mx.eval(step())
    return time.perf_counter() - start


def _run(use: Use, race: Race) -> Timing:
    _seconds(race.ours), _seconds(race.stock)  # These compile.
    ours: list[float] = []
    stock: list[float] = []
    for rounds in range(1, _MOST_ROUNDS + 1):
        ours.append(_seconds(race.ours))
        stock.append(_seconds(race.stock))
        ratio = min(ours) / median(stock)
        if rounds >= _USUAL_ROUNDS and ratio <= _CLEARLY_SLOWER:
            break
        if rounds > 1 and ratio > _HOPELESS and sum(ours) > _PATIENCE:
            break
    unit, is_slower = 1e6 / race.layers, ratio > _CLEARLY_SLOWER
    if use.has_to_win():
        is_slower = min(stock) / median(ours) <= _CLEARLY_SLOWER
    times = median(ours) * unit, median(stock) * unit
    return Timing(use.kernel, use.cache, race.shape, *times, "stock" if is_slower else "ours")


def time_uses(uses: Iterable[Use]) -> dict[Use, Timing]:
    """Of those that have a race. On the CPU ours are many times as fast, so none is timed."""
    if not on_gpu():
        return {}
    return {use: _run(use, race) for use in uses if (race := use.race())}
