"""Fused kernels for MLX inference engines."""

# First, so that a missing or different MLX is explained before anything else imports it.
from . import _extension as _extension

# isort: split
from . import moe, sglang
from ._backends import register_library
from ._build import VERSION as __version__
from ._integrations.mlx_lm import PrefixCache, accelerate, cache_stats, restore, to_paged
from ._ops import (
    add_rms_norm,
    append_kv,
    copy_blocks,
    gated_delta_step,
    locate_tokens,
    paged_attention,
    rope,
    rope_pool_fused,
)
from ._ops.rotary import Rotary

__all__ = [
    "PrefixCache",
    "Rotary",
    "__version__",
    "accelerate",
    "add_rms_norm",
    "append_kv",
    "cache_stats",
    "copy_blocks",
    "gated_delta_step",
    "locate_tokens",
    "moe",
    "paged_attention",
    "register_library",
    "restore",
    "rope",
    "rope_pool_fused",
    "sglang",
    "to_paged",
]
