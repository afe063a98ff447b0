"""rope_pool_fused, Rotary, rope, append_kv and locate_tokens."""
