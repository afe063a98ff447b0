"""The ops, and the Rotary that describes a rotation to them."""

from .rope_family import append_kv, locate_tokens, rope, rope_pool_fused

__all__ = ["append_kv", "locate_tokens", "rope", "rope_pool_fused"]
