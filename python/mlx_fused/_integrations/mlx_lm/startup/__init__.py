"""Before a model relies on a kernel, checks that it is right on this device, and that it pays.

The trial steps note each call that they give to a kernel. A reader turns such a note into *uses*,
which `check` compares with stock MLX and `tune` times against it. An op family joins both by
listing its readers here.
"""

from collections.abc import Callable, Iterable

from . import attention, blocks, rope
from .check import find_faults, is_needed, require_format
from .tune import Timing, time_uses
from .use import Use

__all__ = ["READERS", "Timing", "Use", "find_faults", "is_needed", "require_format", "time_uses"]

# Each takes how the layer's pools are stored, or None if it has none, and the rest of the note.
READERS: dict[str, tuple[Callable[..., Iterable[Use]], ...]] = {
    "norm": (rope.Norm.read,),
    "rotation": (rope.Rotate.read,),
    "fused write": (rope.FusedWrite.read,),
    "attention": (attention.Attention.read,),
    "pools": (rope.SlotWrite.read, blocks.Gather.read, blocks.CopyBlocks.read),
}
