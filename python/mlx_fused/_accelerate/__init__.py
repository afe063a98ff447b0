"""Pickles name this package, so it stays. The code is in ``_integrations.mlx_lm``."""

from .._integrations.mlx_lm import Report, accelerate, restore

__all__ = ["Report", "accelerate", "restore"]
