"""Keeps the graph of a decoding step, and builds it again without the model's Python.

`step.py` describes a step as a key and some arrays, `trace.py` runs the model on placeholders for
those, and `replayer.py` decides when to trace and what to keep.
"""

from .replayer import Replayer, Status

__all__ = ["Replayer", "Status"]
