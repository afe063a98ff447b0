"""A paged KV cache for mlx-lm. Read blocks, sequences, step, store and cache, in that order.

The first two are the bookkeeping, which knows nothing of MLX.
"""
