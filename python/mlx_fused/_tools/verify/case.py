"""What a case is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import mlx.core as mx

Check = Callable[[mx.Dtype], object]  # Raises Mismatch.

# A family's CASES maps the name of each op to functions that return these.
Named = Iterator[tuple[str, Check]]


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    check: Check
