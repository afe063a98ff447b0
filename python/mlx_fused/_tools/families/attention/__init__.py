"""The checks and benchmarks of paged_attention."""
