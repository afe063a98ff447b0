"""The ops, and the Rotary that describes a rotation to them."""

from .attention import copy_blocks, paged_attention
from .rope_family import append_kv, locate_tokens, rope, rope_pool_fused

__all__ = [
    "append_kv",
    "copy_blocks",
    "locate_tokens",
    "paged_attention",
    "rope",
    "rope_pool_fused",
]
