"""A paged KV cache for mlx-lm. docs/architecture.md gives the order in which to read it."""
