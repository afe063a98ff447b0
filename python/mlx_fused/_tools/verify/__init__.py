"""Checks the kernels against a float64 oracle, for `mlx-fused selftest` and for the test suite."""
