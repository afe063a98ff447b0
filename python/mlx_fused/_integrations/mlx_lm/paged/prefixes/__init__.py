"""A prompt cache that finds prefixes by their content, and holds each block once."""

from .cache import PrefixCache

__all__ = ["PrefixCache"]
