"""Decides, for one model, which calls may go to our kernels."""

import warnings
from collections.abc import Iterable

import mlx.core as mx

from ...._backends import default_backend
from ..paged.pools import Format
from . import attention, blocks, check, delta, experts, linear, norm, rope, router, tune
from .use import DTYPES, Use

# For each kind of question, the uses that read its numbers.
USES: dict[str, tuple[type[Use], ...]] = {
    "rope_cache": (rope.FusedWrite,),
    "attention": (attention.Attention,),
    "pools": (rope.SlotWrite, blocks.Gather, blocks.CopyBlocks),
    "gated_delta": (delta.GatedDelta,),
    "experts": (experts.Experts,),
    "route": (router.Route,),
    "add_rms_norm": (norm.AddRmsNorm,),
    "linear": (linear.Linear,),
}

_ADVICE = "Please run `mlx-fused selftest`, and put its output in a bug report."


def _loses(use: Use) -> bool:
    return use.loses_on_cuda() and default_backend().name == "cuda"


class Gate:
    """During the trial steps it only collects uses. Later it checks any new one on the spot."""

    def __init__(self) -> None:
        self.timings: list[tune.Timing] = []
        self._collected: dict[Use, None] | None = {}
        self._checked: set[tuple[object, Use]] = set()
        self._faults: dict[str, str] = {}  # By kernel. One wrong variant casts doubt on all.
        self._slower: set[Use] = set()
        self._chosen: set[Use] = set()  # By a race.

    def judge(self, device: int, kind: str, *numbers: int) -> str | None:
        """The reason to leave a call to stock MLX, if there is one. `device` keeps memos apart."""
        uses = [cls.read(*numbers) for cls in USES[kind]]
        if self._collected is not None:
            self._collected |= {other: None for use in uses for other in use.variants()}
            return None
        self._check(uses, stacklevel=2)
        for use in uses:
            if why := self._faults.get(use.kernel):
                return why
            if use.as_timed() in self._slower or _loses(use):
                return (
                    f"stock MLX is {'about as fast, or ' * use.has_to_win()}faster on this device"
                )
            if use.as_timed() not in self._chosen and use.has_to_win():
                return "ours was not timed, and on this device it has to be clearly faster"
        return None

    def require_pools(self, format: Format | None, dtype: mx.Dtype, *sizes: int) -> None:
        """Pools have no stock path, so this raises."""
        numbers = True, *(format or (0, 0)), DTYPES.index(dtype, 1), *sizes
        if why := self.judge(0, "pools", *numbers):
            raise ValueError(f"[accelerate] These keys cannot be paged, since {why}. {_ADVICE}")

    @property
    def why_no_pools(self) -> str | None:
        return next(filter(None, (self._faults.get(cls.kernel) for cls in USES["pools"])), None)

    def check_and_time(self, times: bool) -> bool:
        """Ends the collecting. Returns whether anything is left out."""
        uses, self._collected = list(self._collected or ()), None
        self._check(uses, stacklevel=3)
        uses = [use for use in uses if use.kernel not in self._faults and not _loses(use)]
        raced = [u for u in uses if times and not (u.cache == "paged" and self.why_no_pools)]
        timed = tune.time_uses(raced)
        self.timings = list(timed.values())
        self._slower = {use.as_timed() for use, one in timed.items() if one.choice == "stock"}
        self._chosen = {use.as_timed() for use in timed} - self._slower
        untimed = (use for use in uses if use not in timed and use.has_to_win())
        return bool(self._faults or self._slower or any(untimed))

    def _check(self, uses: Iterable[Use], stacklevel: int) -> None:
        try:
            backend = default_backend()
        except RuntimeError as error:
            for kernel in {
                "rope",
                "attention",
                *(use.kernel for use in uses),
            } - self._faults.keys():
                self._leave_out(kernel, f"fails on this device ({error})", stacklevel + 1)
            return
        # The CPU's kernels are the very ones that the tests have run.
        for use in uses if backend.name != "cpu" else ():
            if use.kernel not in self._faults and (backend, use) not in self._checked:
                if fault := check.fault_of(use):
                    self._leave_out(use.kernel, fault, stacklevel + 1)
                self._checked.add((backend, use))

    def _leave_out(self, kernel: str, fault: str, stacklevel: int) -> None:
        self._faults[kernel] = f"the {kernel} kernel {fault}"
        text = f"[accelerate] The {kernel} kernel {fault}, so it is left out. {_ADVICE}"
        warnings.warn(text, RuntimeWarning, stacklevel=stacklevel + 1)
