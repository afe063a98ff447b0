"""The pickle of an accelerated model names this function."""

from .._integrations.mlx_lm.hooks import _blank

__all__ = ["_blank"]
