"""What accelerate tells its caller."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from .replay import Status
from .startup import Timing

_NOUNS = {
    "linear": "groups of quantized products",
    "gated_delta": "gated delta layers",
    "experts": "layers of experts",
    "route": "routers",
}


def _reasons(verb: str, reasons: dict[str, str]) -> list[str]:
    return [f"  {count} {verb}: {why}" for why, count in Counter(reasons.values()).items()]


class Launches(NamedTuple):
    """The nodes of a decoding step's graph that are not views."""

    stock: int = 0
    ours: int = 0


@dataclass(frozen=True)
class Report:
    """Three questions about each attention module, and the reason wherever the answer is no.

    Attributes:
        fused: The modules whose norms, rotations and cache update are one launch.
        attention: Those whose attention we can take over.
        paged: Those whose keys and values are in pools. Without ``paged=True``, this and
            ``not_paged`` are empty.
        rules: How often each rule applies in a decoding step of one sequence.
        left_to_stock: For the rules of experts, routers, gated delta layers and norms, the first
            reason that one did not apply.
        launches: Of that step, without and with us.
        no_batches: Why a paged batch runs one sequence at a time, if it does.
        tuning: Each kernel that was timed against stock MLX, with both times and the choice. The
            summary has only those that were left out.
        replay: With ``compile=True``, the counts of traces and of replayed steps. It stays current.
    """

    fused: list[str]
    skipped: dict[str, str]
    attention: list[str] = field(default_factory=list)
    stock_attention: dict[str, str] = field(default_factory=dict)
    paged: list[str] = field(default_factory=list)
    not_paged: dict[str, str] = field(default_factory=dict)
    rules: dict[str, int] = field(default_factory=dict)
    launches: Launches = field(default_factory=Launches)
    no_batches: str | None = None
    tuning: list[Timing] = field(default_factory=list, compare=False)
    left_to_stock: dict[str, str] = field(default_factory=dict)
    replay: Status | None = field(default=None, compare=False)

    @property
    def not_compiled(self) -> str | None:
        """Why a step could not be traced, the last time that one could not."""
        return self.replay.why if self.replay else None

    def __str__(self) -> str:
        total = len(self.fused) + len(self.skipped)
        lines = [f"mlx-fused: {len(self.fused)} of {total} attention layers fused"]
        if self.paged or self.not_paged:
            lines[0] += f", {len(self.paged)} paged, {len(self.attention)} with our attention"
        lines += _reasons("skipped", self.skipped) + _reasons("not paged", self.not_paged)
        if self.paged or self.not_paged:
            lines += _reasons("with stock attention", self.stock_attention)
        for rule, noun in _NOUNS.items():
            count, why = self.rules.get(rule), self.left_to_stock.get(rule)
            if count or why:
                rest = f"; stock where {why}" if why else ""
                lines.append(f"  {count or 0} {noun} fused{rest}")
        lines += [f"  not compiled: {why}" for why in [self.not_compiled] if why]
        # A model has a dozen sizes of products, and on a Mac stock is expected to keep them.
        lines += [f"  {t}" for t in self.tuning if t.choice == "stock" and t.kernel != "linear"]
        return "\n".join(lines)
