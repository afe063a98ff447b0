"""The checks and benchmarks of copy_blocks and the gather."""
