"""mlx-lm's own prompt cache, for the caches that cannot be shared block by block."""

import copy
from typing import Any

from ..cache import PagedKVCache
from ..lists import leaves_of


class WholeCaches:
    """Each entry is a whole copy. The PrefixCache that owns it sets the limits."""

    def __init__(self) -> None:
        from mlx_lm.models.cache import LRUPromptCache

        self.entries = LRUPromptCache(max_size=1 << 63)
        self.has_blocks = False

    def fetch(self, model: Any, tokens: list[Any]) -> tuple[Any, int]:
        caches, rest = self.entries.fetch_nearest_cache(model, tokens) if tokens else (None, [])
        return caches, len(tokens) - len(rest)

    def insert(self, model: Any, tokens: list[Any], caches: Any, kind: str) -> None:
        """After drafting, a model's caches lack the last token, and its draft's may lack two."""
        from mlx_lm.models.cache import can_trim_prompt_cache

        caches = copy.deepcopy(caches)
        leaves = leaves_of(caches)
        offsets = [one for one in leaves if type(getattr(one, "offset", None)) is int]
        lengths = {one.offset for one in offsets if one.offset}
        if lengths and lengths <= set(range(len(tokens) - 2, len(tokens) + 1)):
            if len(lengths) > 1 and not can_trim_prompt_cache(offsets):
                return
            tokens = tokens[: min(lengths)]
            for one in offsets:
                if one.offset > len(tokens):
                    one.trim(one.offset - len(tokens))
        self.has_blocks |= PagedKVCache in map(type, leaves)
        self.entries.insert_cache(model, tokens, caches, cache_type=kind)

    def drop_one(self) -> bool:
        count = len(self.entries)
        self.entries.trim_to(n_sequences=count - 1)
        return count > 0
