"""Times each kernel against what would run in its place."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

import mlx.core as mx

from ...._backends import on_gpu
from .use import Race, Use

# Ours is left out only if it takes more than this many times as long as stock.
_CLEARLY_SLOWER = 1.25

# A race that ours seems to lose goes on beyond the usual rounds, in case that was noise.
_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 3, 7, 50
_MOST_SECONDS = 0.1


@dataclass(frozen=True)
class Timing:
    """One layer of a decoding step, in microseconds, with the building of its graph."""

    kernel: str
    cache: str
    shape: str
    ours: float
    stock: float

    @property
    def choice(self) -> str:
        return "stock" if self.ours > _CLEARLY_SLOWER * self.stock else "ours"

    def __str__(self) -> str:
        return (
            f"{self.kernel}, {self.cache} cache, {self.shape}: "
            f"ours {self.ours:.1f} us, stock {self.stock:.1f} us; uses {self.choice}"
        )


def _run(use: Use, race: Race) -> Timing:
    """The two take turns. Noise only adds time, so the best round of each counts."""
    for step in (race.ours, race.stock):
        mx.eval(step())  # Compiles.
    best, deadline = [math.inf, math.inf], time.perf_counter() + _MOST_SECONDS
    for rounds in range(1, _MOST_ROUNDS + 1):
        for side, step in enumerate((race.ours, race.stock)):
            start = time.perf_counter()
            mx.eval(step())
            best[side] = min(best[side], (time.perf_counter() - start) * 1e6 / race.layers)
        timing = Timing(use.kernel, str(use.storage), race.shape, *best)
        is_won = rounds >= _USUAL_ROUNDS and timing.choice == "ours"
        if is_won or (rounds >= _FEWEST_ROUNDS and time.perf_counter() > deadline):
            break
    return timing


def time_uses(uses: Iterable[Use]) -> dict[Use, Timing]:
    """Of those that have a race. On the CPU ours are many times as fast, so none is timed."""
    if not on_gpu():
        return {}
    return {use: _run(use, race) for use in uses if (race := use.race())}
