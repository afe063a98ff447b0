"""Before a model relies on a kernel, checks that it is right on this device, and that it pays.

A rule asks the model's gate before it gives a call to a kernel. The gate turns the question into
*uses*, which `check` compares with stock MLX and `tune` times against it. An op family joins both
by listing its uses in `gate.py`.
"""

from .gate import Gate
from .tune import Timing

__all__ = ["Gate", "Timing"]
