"""Makes SGLang's MLX back end use this library."""

from ._integrations.sglang import install
from ._integrations.sglang import plugin as _plugin  # noqa: F401

__all__ = ["install"]
