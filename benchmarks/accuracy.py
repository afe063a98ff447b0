"""The error of rope and of mx.fast.rope against position, in float32, on the default device."""

import argparse
from collections.abc import Callable

import mlx.core as mx
import numpy as np
from matplotlib.figure import Figure

import mlx_fused
from mlx_fused._tools.families.rope import oracle

SIZE, BASE, WINDOW = 128, 10_000.0, 64


def largest_error(rope: Callable[..., mx.array], last: int) -> float:
    """Over the positions up to `last`, as a share of the length of each pair."""
    x = np.random.default_rng(0).standard_normal((WINDOW, 1, SIZE), np.float32)
    first = last - WINDOW + 1
    got = rope(
        mx.array(x.swapaxes(0, 1)), SIZE, traditional=False, base=BASE, scale=1.0, offset=first
    )
    positions = np.arange(first, last + 1)
    exact, lengths = oracle.rotate(x.astype(np.float64), positions, oracle.RotarySpec(SIZE, BASE))
    return float((np.abs(np.array(got).swapaxes(0, 1) - exact) / lengths).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", help="also draw the errors in this file")
    path = parser.parse_args().plot
    positions = [2**power - 1 for power in range(7, 32, 2)]
    ops = {"mlx_fused.rope": mlx_fused.rope, "mx.fast.rope": mx.fast.rope}
    errors = {name: [largest_error(op, last) for last in positions] for name, op in ops.items()}
    print(f"{'position':>12}", *(f"{name:>15}" for name in ops))
    for position, *own in zip(positions, *errors.values(), strict=True):
        print(f"{position:>12}", *(f"{error:>15.1e}" for error in own))
    if path:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="position", ylabel="largest error / length of the pair")
        for name, own in errors.items():
            axes.loglog(positions, own, marker="o", label=name)
        axes.set_title(f"float32, {mx.device_info()['device_name']}")
        axes.legend()
        figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
