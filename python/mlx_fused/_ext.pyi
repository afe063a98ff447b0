# Generated from the bindings by ./dev stubs.

from collections.abc import Sequence
from typing import Any

import mlx.core

shares_mlx_types: bool = True

def paged_attention(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: object | None,
    arg6: object | None,
    arg7: object | None,
    arg8: object | None,
    arg9: object | None,
    arg10: object | None,
    arg11: object | None,
    arg12: object | None,
    arg13: object | None,
    arg14: object | None,
    arg15: object | None,
    arg16: object | None,
    arg17: object | None,
    arg18: object | None,
    /,
) -> object: ...
def copy_blocks(
    arg0: object | None, arg1: object | None, arg2: object | None, arg3: object | None, /
) -> list[Any]: ...
def gather(
    arg0: object | None,
    arg1: int | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: int | None,
    arg6: object | None,
    /,
) -> mlx.core.array: ...
def gated_delta_step(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: object | None,
    arg6: object | None,
    arg7: object | None,
    arg8: object | None,
    arg9: object | None,
    arg10: object | None,
    arg11: object | None,
    arg12: object | None,
    arg13: object | None,
    arg14: object | None,
    arg15: object | None,
    arg16: object | None,
    arg17: object | None,
    /,
) -> tuple[mlx.core.array, Any, mlx.core.array]: ...
def experts(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: object | None,
    arg6: object | None,
    arg7: object | None,
    arg8: object | None,
    arg9: object | None,
    arg10: object | None,
    arg11: object | None,
    /,
) -> mlx.core.array: ...
def linear(
    arg0: object | None,
    arg1: list[Any] | None,
    arg2: object | None,
    arg3: object | None,
    arg4: float | None,
    arg5: bool | None,
    /,
) -> list[mlx.core.array]: ...
def silu_mul(
    arg0: object | None, arg1: object | None, arg2: object | None, /
) -> mlx.core.array: ...
def weighted_sum(
    arg0: object | None, arg1: object | None, arg2: object | None, arg3: object | None, /
) -> mlx.core.array: ...
def weighted_sum_rms_norm(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: object | None,
    /,
) -> tuple[mlx.core.array, mlx.core.array]: ...
def add_rms_norm(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    /,
) -> tuple[mlx.core.array, mlx.core.array]: ...

class Rotary:
    pass

def rotary_from_freqs(
    arg0: Sequence[float], arg1: Sequence[int], arg2: int, arg3: bool, arg4: float, arg5: float, /
) -> Rotary: ...
def rotary_from_table(arg0: mlx.core.array, arg1: bool, /) -> Rotary: ...
def rope_pool_fused(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: object | None,
    arg6: object | None,
    arg7: object | None,
    arg8: object | None,
    arg9: object | None,
    arg10: object | None,
    arg11: Rotary | None,
    arg12: object | None,
    arg13: object | None,
    arg14: object | None,
    arg15: object | None,
    arg16: object | None,
    /,
) -> tuple[mlx.core.array, mlx.core.array, Any, Any]: ...
def apply_rotary(
    arg0: Rotary | None, arg1: object | None, arg2: object | None, arg3: object | None, /
) -> mlx.core.array: ...
def rope(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: object | None,
    arg6: object | None,
    arg7: object | None,
    /,
) -> mlx.core.array: ...
def append_kv(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: object | None,
    arg6: Rotary | None,
    arg7: object | None,
    arg8: object | None,
    arg9: object | None,
    /,
) -> tuple[Any, Any]: ...
def locate_tokens(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: object | None,
    /,
) -> tuple[mlx.core.array, mlx.core.array]: ...
def rope_cache(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: object | None,
    arg6: int | None,
    arg7: object | None,
    arg8: Rotary | None,
    arg9: object | None,
    arg10: object | None,
    arg11: float | None,
    arg12: object | None,
    arg13: object | None,
    arg14: object | None,
    arg15: object | None,
    /,
) -> list[Any]: ...
def write_slots(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: object | None,
    /,
) -> list[Any]: ...
def route(
    arg0: object | None,
    arg1: object | None,
    arg2: object | None,
    arg3: object | None,
    arg4: object | None,
    arg5: object | None,
    arg6: object | None,
    arg7: object | None,
    arg8: object | None,
    arg9: object | None,
    arg10: object | None,
    arg11: object | None,
    arg12: object | None,
    arg13: object | None,
    /,
) -> tuple[mlx.core.array, mlx.core.array]: ...

class Backend:
    @property
    def name(self) -> str: ...
    @property
    def cores(self) -> int: ...
    def describe(self) -> str: ...
    def register_library(self, arg: str, /) -> None: ...
    def address(self, arg: mlx.core.array, /) -> int: ...

def load_backend(library: str, setting: str, inner: Backend | None = None) -> Backend: ...
def create_metal_backend(arg: str, /) -> Backend: ...
def backend_for(arg: bool, /) -> Backend: ...
def set_backend(arg0: bool, arg1: Backend | None, arg2: str, /) -> None: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(arg: str, /) -> None: ...
def force_plans(
    *,
    cores: int = 0,
    split: bool = False,
    heads_per_thread: int = 0,
    most_spans: int = 0,
    most_workers: int = 0,
) -> None: ...
def count_launches(arg: object, /) -> int: ...
def call_hooked(arg0: object, arg1: tuple[Any, ...], arg2: dict[str, Any], /) -> object: ...
def call_stand_in(*args: object, **kwargs: object) -> object: ...
def run_step(
    arg0: object | None,
    arg1: object | None,
    arg2: int,
    arg3: bool,
    arg4: object,
    arg5: tuple[Any, ...],
    arg6: dict[str, Any],
    /,
) -> object: ...
def rules() -> dict[str, Any]: ...

class Indices:
    def append(
        self, arg0: object, arg1: mlx.core.array, arg2: mlx.core.array, arg3: bool, /
    ) -> tuple[Any, Any]: ...
    def gather(
        self, arg0: object, arg1: int, arg2: int, /
    ) -> tuple[mlx.core.array, mlx.core.array]: ...
    def arrays(self) -> list[mlx.core.array]: ...

def make_indices(
    arg0: mlx.core.array,
    arg1: mlx.core.array,
    arg2: mlx.core.array,
    arg3: mlx.core.array,
    arg4: mlx.core.array | None,
    arg5: mlx.core.array | None,
    arg6: int,
    arg7: int | None,
    arg8: int | None,
    arg9: Sequence[mlx.core.array],
    /,
) -> Indices: ...
def has_hadamard_in_values(arg0: int, arg1: int, arg2: int, /) -> bool: ...
def upload(arg: bytes, /) -> mlx.core.array: ...
def dependencies_of_gather(arg: mlx.core.array, /) -> list[mlx.core.array] | None: ...
def count_pending_writes(arg: object, /) -> int: ...
def has_running_writes(arg: object, /) -> bool: ...
def size_before_slicing(arg: mlx.core.array, /) -> int: ...
def is_same_array(arg0: mlx.core.array, arg1: mlx.core.array, /) -> bool: ...
def is_pending(arg: mlx.core.array, /) -> bool: ...
def is_unused(arg: mlx.core.array, /) -> bool: ...

class Contents:
    def __init__(self, arg0: object, arg1: object | None = None, /) -> None: ...
    @property
    def fingerprint(self) -> int: ...

class Tape:
    def __init__(
        self,
        arg0: Sequence[mlx.core.array],
        arg1: Sequence[mlx.core.array],
        arg2: Sequence[int],
        arg3: Contents,
        /,
    ) -> None: ...
    def replay(self, arg0: Sequence[mlx.core.array], arg1: Contents, /) -> list[mlx.core.array]: ...
    def is_same(self, arg: Tape, /) -> bool: ...

def point_at(arg0: mlx.core.array, arg1: mlx.core.array, /) -> None: ...
def placeholder(arg0: Sequence[int], arg1: mlx.core.Dtype, /) -> mlx.core.array: ...
def is_tracing() -> bool: ...
