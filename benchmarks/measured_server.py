"""Runs the server of the package that is named first. For each line of input it prints a peak.

That is the most memory that was in use, less the weights, when an evaluation had ended. So it has
the old and the new arrays of a cache that grows, but not a prompt's activations.
"""

import runpy
import sys
import threading
from typing import Any

import mlx.core as mx

seen: list[int] = []


def measured_eval(*arrays: Any, stock: Any = mx.eval) -> None:
    stock(*arrays)
    mx.synchronize()
    seen.append(mx.get_active_memory())


def answer() -> None:
    for weights in sys.stdin:
        print(max(seen) - int(weights), flush=True)


if __name__ == "__main__":
    mx.eval = measured_eval
    threading.Thread(target=answer, daemon=True).start()
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
