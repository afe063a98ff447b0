"""Times the ops against stock MLX, for `mlx-fused bench` and for the scripts in benchmarks/."""
