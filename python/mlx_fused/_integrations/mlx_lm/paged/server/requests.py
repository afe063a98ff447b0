"""A request on its way through the server, and the memory that it needs."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from queue import Queue
from typing import Any

from ..blocks import BLOCK_SIZE, blocks_for
from ..budget import bytes_for, in_bytes
from ..cache import PagedKVCache
from ..lists import leaves_of
from ..prefixes.layers import can_be_shared, state_spacing
from ..sequences import MARGIN, RECENT, RECENT_MARGIN
from ..store import Shelf

# A prompt is cut for a recurrent state at most this often, since short chunks are slower.
_SHORTEST_CHUNK, _MOST_CUTS = 256, 8


class RequestError(Exception):
    """Ends one request. Unlike its cause, it has no frames that would keep caches alive."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(eq=False)
class Ticket:
    """Stands in for the queue through which mlx-lm answers a request."""

    queue: Queue[Any]
    tokens: list[int] = field(default_factory=list)
    ends: dict[int, str] = field(default_factory=dict)  # Of its messages, with their kinds.
    has_images: bool = False
    context: Any = None  # mlx-lm's, once the request has been accepted.
    is_waiting: bool = True

    def put(self, item: Any) -> None:
        if isinstance(item, Exception):
            item, self.is_waiting = self._reported(item), False
        elif self.context is None:
            self.context = item
        self.queue.put(item)

    def _reported(self, error: Exception) -> Exception:
        message = str(error).removeprefix("[accelerate] ")
        if isinstance(error, RequestError):
            return RequestError(error.status, message)
        if isinstance(error, MemoryError):
            return RequestError(413, message)
        if self.context is None:
            return error
        logging.error("A request failed.", exc_info=error)
        return RequestError(500, f"{type(error).__name__}: {message}")


class Demand:
    """What the sequences of a model need, going by a set of its empty caches."""

    def __init__(self, caches: Any, chunk: int) -> None:
        self._chunk = chunk
        paged = [one._store for one in leaves_of(caches) if type(one) is PagedKVCache]
        self.stores = list(dict.fromkeys(paged))
        self.budget = paged[0].budget if paged else None
        self.state_bytes = paged[0].stores.footprint.state_bytes if paged else 0
        self.is_shared = can_be_shared(caches)
        self.keeps_states = self.is_shared and self.state_bytes > 0

    def blocks(self, tokens: int, chunks: int = 2) -> dict[Shelf, int]:
        """To run that many more tokens. In a step, a window still has the chunk before it."""
        recent = 1 + blocks_for(min(tokens, chunks * (RECENT + RECENT_MARGIN + BLOCK_SIZE)))
        return {store.recent: recent for store in self.stores if store.recent} | {
            store: 1 + blocks_for(min(tokens, window + MARGIN + chunks * self._chunk))
            if (window := store.ledger.window)
            else 1 + blocks_for(tokens)
            for store in self.stores
        }

    def check(self, tokens: int) -> None:
        """With a block more, since a request that is cached has to copy its last one."""
        needed = bytes_for(self.blocks(tokens + BLOCK_SIZE)) + self.state_bytes
        if self.budget and needed > self.budget.limit:
            raise RequestError(
                413,
                f"The prompt's {tokens} tokens need {in_bytes(needed)} of cache, but kv_memory is "
                f"{in_bytes(self.budget.limit)}. Shorten it, or raise the server's --kv-memory.",
            )

    def cuts(self, done: int, end: int, forks: Iterable[int]) -> set[int]:
        """Where a recurrent model's prompt should pause, so that its state can be kept."""
        if not self.keeps_states:
            return set()
        spacing = max(state_spacing(self.stores), (end - done) // _MOST_CUTS)
        spacing = -(-max(spacing, 1) // _SHORTEST_CHUNK) * _SHORTEST_CHUNK
        regular = range(done + spacing, end, spacing) if spacing < self._chunk else ()
        # The last tokens before a fork are often alike by chance, so this stays short of them.
        early = (fork - fork % BLOCK_SIZE for fork in forks)
        return {cut for cut in chain(regular, early) if done < cut < end}
