"""What accelerate tells its caller."""

from collections import Counter
from dataclasses import dataclass, field

from .startup import Timing


def _reasons(verb: str, reasons: dict[str, str]) -> list[str]:
    return [f"  {count} {verb}: {why}" for why, count in Counter(reasons.values()).items()]


@dataclass(frozen=True)
class Report:
    """Three questions about each attention module, and the reason wherever the answer is no.

    Attributes:
        fused: The modules whose norms, rotations and cache update are one launch.
        attention: Those whose attention we can take over.
        paged: Those whose keys and values are in pools. Without ``paged=True``, this and
            ``not_paged`` are empty.
        tuning: Each kernel that was timed against stock MLX, with both times and the choice. The
            summary has only those that were left out.
    """

    fused: list[str]
    skipped: dict[str, str]
    attention: list[str] = field(default_factory=list)
    stock_attention: dict[str, str] = field(default_factory=dict)
    paged: list[str] = field(default_factory=list)
    not_paged: dict[str, str] = field(default_factory=dict)
    tuning: list[Timing] = field(default_factory=list, compare=False)

    def __str__(self) -> str:
        total = len(self.fused) + len(self.skipped)
        lines = [f"mlx-fused: {len(self.fused)} of {total} attention layers fused"]
        if self.paged or self.not_paged:
            lines[0] += f", {len(self.paged)} paged, {len(self.attention)} with our attention"
        lines += _reasons("skipped", self.skipped) + _reasons("not paged", self.not_paged)
        if self.paged or self.not_paged:
            lines += _reasons("with stock attention", self.stock_attention)
        lines += [f"  {timing}" for timing in self.tuning if timing.choice == "stock"]
        return "\n".join(lines)
