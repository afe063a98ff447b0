from collections.abc import Sequence
from typing import Any

import mlx.core as mx

shares_mlx_types: bool

class Rotation: ...
class Claim: ...

class Backend:
    @property
    def name(self) -> str: ...
    def describe(self) -> str: ...
    def register_library(self, path: str, /) -> None: ...
    def address(self, x: mx.array, /) -> int: ...

def load_backend(library: str, shaders: str, /) -> Backend: ...
def create_metal_backend(shaders: str, /) -> Backend: ...
def backend_for(gpu: bool, /) -> Backend: ...
def set_backend(gpu: bool, backend: Backend | None, why_not: str, /) -> None: ...
def instruction_sets() -> list[str]: ...
def force(instruction_set: str, split: bool, heads_per_thread: int, /) -> None: ...
def is_tracing() -> bool: ...
def attention_call(stock: type, cache_classes: object, /) -> object: ...
def rope_call(stock: type, originals: object, read_again: object, /) -> object: ...
def norm_call(stock: type, originals: object, read_again: object, /) -> object: ...
def remember_settings(module: object, /) -> None: ...
def update_cache(
    cache: object, keys: mx.array, values: mx.array, index: int, rows: int, appends: bool, /
) -> tuple[Any, Any] | None: ...
def rotation_from_freqs(
    freqs: Sequence[float],
    axes: Sequence[int],
    start: int,
    traditional: bool,
    scale: float,
    mscale: float,
    /,
) -> Rotation: ...
def rotation_from_table(table: mx.array, traditional: bool, /) -> Rotation: ...

# The ops check the types of their arguments themselves.
def rope_pool_fused(
    q: object,
    k: object,
    v: object,
    positions: object,
    slots: object,
    k_pool: object,
    v_pool: object,
    head_dim: object,
    num_qo_heads: object,
    num_kv_heads: object,
    rope_base: object,
    rotary: Rotation | None,
    q_norm: object,
    k_norm: object,
    norm_eps: object,
    layout: object,
    stream: object,
    /,
) -> tuple[mx.array, mx.array, Any, Any]: ...
def apply_rotary(rotary: Rotation, x: object, positions: object, stream: object, /) -> mx.array: ...
def rope(
    a: object,
    dims: object,
    traditional: object,
    base: object,
    scale: object,
    offset: object,
    freqs: object,
    stream: object,
    /,
) -> mx.array: ...
def append_kv(
    k: object,
    v: object,
    k_cache: object,
    v_cache: object,
    seqlens: object,
    cu_seqlens: object,
    rotary: Rotation | None,
    block_table: object,
    layout: object,
    stream: object,
    /,
) -> tuple[Any, Any]: ...
def locate_tokens(
    seqlens: object,
    cu_seqlens: object,
    num_tokens: object,
    block_size: object,
    block_table: object,
    stream: object,
    /,
) -> tuple[mx.array, mx.array]: ...
def rope_cache(
    q: object,
    k: object,
    v: object,
    keys: object,
    values: object,
    offset: object,
    index: int,
    rotary: Rotation,
    q_norm: object,
    k_norm: object,
    norm_eps: float,
    /,
) -> tuple[mx.array, Any, Any]: ...
def silu_mul(gate: object, up: object, stream: object, /) -> mx.array: ...
def weighted_sum(
    experts: object, weights: object, residual: object, stream: object, /
) -> mx.array: ...
def weighted_sum_rms_norm(
    experts: object,
    weights: object,
    residual: object,
    norm_weight: object,
    eps: object,
    stream: object,
    /,
) -> tuple[mx.array, mx.array]: ...
