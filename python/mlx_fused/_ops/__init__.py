"""The ops, and the Rotary that describes a rotation to them."""

from .attention import copy_blocks, paged_attention
from .delta import gated_delta_step
from .norm import add_rms_norm
from .rope_family import append_kv, locate_tokens, rope, rope_pool_fused

__all__ = [
    "add_rms_norm",
    "append_kv",
    "copy_blocks",
    "gated_delta_step",
    "locate_tokens",
    "paged_attention",
    "rope",
    "rope_pool_fused",
]
