"""The command `mlx-fused`, its self-test and its benchmark."""
