"""The use of paged_attention, on pools or on one of mlx-lm's caches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ...._extension import ext
from ..paged.blocks import BLOCK_SIZE
from ..paged.sequences import RECENT
from .use import DTYPES, CacheUse, Comparison, Race, Storage, dense_storages

# Keys that are too few to be split, and enough for more spans than one SIMD group merges.
_UNSPLIT, _MANY_SPANS = 77, 8400

# A sequence is split if it has more keys than this for each of its queries.
_KEYS_IN_SPAN = 256

_PROMPT = 17  # The fewest queries that get the launch for prompts.

# A race reads this many keys in each layer, and has layers enough to get past the GPU's caches.
_RACE_KEYS, _RACE_BYTES = 4096, 128 << 20


@dataclass(frozen=True)
class Attention(CacheUse):
    kernel = "attention"
    group: int  # Query heads for each KV head.
    kv_heads: int
    sizes: tuple[int, int]  # Of a head of K, and of V.
    sinks: mx.Dtype | None
    window: int | None  # That of its pools.
    is_latent: bool  # It is MLA: K has the rotary keys, and V the latents.

    @classmethod
    def read_sizes(cls, dtype: mx.Dtype, storage: Storage, *numbers: int) -> CacheUse:
        heads, kv_heads, size, v_size, sinks, window, is_latent = numbers
        return cls(
            dtype,
            storage,
            heads // kv_heads,
            kv_heads,
            (size, v_size),
            DTYPES[sinks],
            window or None,
            bool(is_latent),
        )

    def variants(self) -> Sequence[CacheUse]:
        if self.is_latent:
            return [self]
        # mlx-lm refuses sinks on a quantized cache.
        dense = [one for one in dense_storages(*self.sizes) if not (one.format and self.sinks)]
        return [self, *(replace(self, storage=storage, window=None) for storage in dense)]

    def comparisons(self) -> Iterator[Comparison]:
        # The kernel's shape follows from the queries times the group, rounded up to a power of two
        # from 8 to 64. Of the counts that give one shape, the least will do.
        by_shape = {
            min(max((count * self.group - 1).bit_length(), 3), 6): count
            for count in range(_PROMPT - 1, 1, -1)
        }
        # Long sequences take few heads, which keeps their memory small.
        few_heads = replace(self, kv_heads=min(self.kv_heads, 2))
        for queries in (1, *by_shape.values(), _PROMPT):
            window = 30 if self.window or queries > 1 else None
            yield _Batch(self, queries, [_UNSPLIT, 40, 19], window).compare()
            keys = _UNSPLIT + _KEYS_IN_SPAN * (queries if queries < _PROMPT else 1)
            yield _Batch(few_heads, queries, [keys, 40, 19], self.window).compare()
        yield _Batch(replace(self, kv_heads=1), 1, [_MANY_SPANS], self.window).compare()

    def race(self) -> Race | None:
        if self.storage.format and not self.storage.paged and mx.cuda.is_available():
            return None  # There, stock MLX cannot run mlx-lm's quantized attention.
        keys = min(self.window or _RACE_KEYS, _RACE_KEYS)
        # Of mlx-lm's unquantized caches, only a batch is given to our attention.
        lengths = [keys] if self.storage != Storage() else [keys // n for n in (4, 5, 6, 8)]
        each = 2 * _RACE_KEYS * self.kv_heads * sum(self.sizes)
        layers = min(max(_RACE_BYTES // each, 2), 8)
        batch = _Batch(self, 1, lengths, self.window)
        caches = [batch.caches(seed) for seed in range(layers)]
        mask = batch.mask() if len(lengths) > 1 else None
        mx.eval(caches, mask, batch.q, batch.qv, batch.indices, batch.ends, batch.first_recent)

        def chain(layer: Any, q: mx.array) -> mx.array:
            """Each layer waits for the one before, as in a model."""
            for own in caches:
                out = layer(q, own)
                q = out if out.shape == q.shape else q + out[..., :1]
            return q

        rows, size = batch.q.flatten(1, 2), batch.size
        shape = f"{self.group * self.kv_heads} and {self.kv_heads} heads of {size}"
        return Race(
            f"{shape}, {len(lengths)} x {lengths[0]} keys",
            layers,
            lambda: chain(batch.ours, rows),
            lambda: chain(lambda q, own: batch.stock(q, own, mask), batch.q),
        )


class _Batch:
    """Sequences that are padded on the left in a dense cache, or in scattered blocks of a pool."""

    def __init__(
        self, use: Attention, queries: int, lengths: list[int], window: int | None
    ) -> None:
        self.use, self.queries, self.window = use, queries, window
        count, heads = len(lengths), use.group * use.kv_heads
        width = -(-max(lengths) // BLOCK_SIZE)
        self.shape = count, width * BLOCK_SIZE
        self.size = use.sizes[0] + use.is_latent * use.sizes[1]  # The terms of a score.
        self.scale = 2 * self.size**-0.5
        self.q = use.heads(0, count, heads, queries, use.sizes[0])
        self.qv = use.heads(1, count, heads, queries, self.size - use.sizes[0])
        self.sinks = None if use.sinks is None else (5 + use.normal(1, heads)).astype(use.sinks)
        own, table = mx.array(lengths), None
        if use.storage.paged:
            table = mx.arange(count * width - 1, -1, -1).reshape(count, width)
            self.starts, self.ends = mx.array([2 if use.window else 0] * count), own
        else:
            self.starts, self.ends = self.shape[1] - own, mx.array([self.shape[1]] * count)
        # Any recent pools have the same table. The third sequence has fewer keys there.
        earlier = [3 if i == 2 else RECENT for i in range(count)]
        first = mx.maximum(own - queries - mx.array(earlier), self.starts)
        self.first_recent = first if use.storage.has_recent else None
        self.indices: dict[str, Any] = {
            "cu_seqlens": mx.arange(count + 1) * queries if queries > 1 else None,
            "block_table": table,
            "kv_starts": self.starts if use.window or table is None else None,
            "qv": self.qv.swapaxes(1, 2).flatten(0, 1) if use.is_latent else None,
        }

    def caches(self, seed: int) -> list[Any]:
        use, (count, keys) = self.use, self.shape
        outer = count, use.kv_heads, keys
        if use.storage.paged:
            outer = count * keys // BLOCK_SIZE, BLOCK_SIZE, use.kv_heads
        sides = enumerate(use.sizes, 2 + 2 * seed)
        pools = [use.storage.store(use.normal(own, *outer, size)) for own, size in sides]
        recent = enumerate(use.sizes * use.storage.has_recent, 100 + 2 * seed)
        return pools + [use.normal(own, *outer, size) for own, size in recent]

    def mask(self, first: mx.array | None = None, window: int | None = None) -> mx.array:
        first, window = self.starts if first is None else first, window or self.window
        keys = mx.arange(self.shape[1])
        starts, ends = (x[:, None, None, None] for x in (first, self.ends))
        behind = ends - self.queries + mx.arange(self.queries)[:, None] - keys
        return (keys >= starts) & (behind >= 0) & (behind < (window or keys.size))

    def ours(self, q: mx.array, caches: list[Any]) -> Any:
        (paged, format), at, first = self.use.storage, self.indices, self.first_recent
        recent = (*caches[2:], at["block_table"], self.ends, first, first) if caches[2:] else None
        # fmt: off
        return ext.paged_attention(
            q, caches[0], caches[1], self.ends, at["cu_seqlens"], at["block_table"], at["qv"],
            self.scale, True, self.window, None, self.sinks, at["kv_starts"],
            "NHD" if paged else "HND", format and format.bits, None, False, None, recent,
        )
        # fmt: on

    def stock(self, q: mx.array, caches: list[Any], mask: mx.array | None) -> Any:
        """What a model runs without our attention."""
        from mlx_lm.models.base import quantized_scaled_dot_product_attention

        (paged, format), (k, v, *recent) = self.use.storage, caches
        if paged:
            table = self.indices["block_table"]

            def gather(side: int) -> mx.array:
                own = (
                    (recent[side], table, self.ends, self.first_recent, side == 0)
                    if recent
                    else None
                )
                where = table, self.ends, self.starts, self.shape[1]
                return ext.gather(caches[side], self.use.sizes[side], *where, own)

            k, v = gather(0), gather(1)
            if self.use.is_latent:
                q, k, mask = self.qv, v, (q * self.scale) @ k.swapaxes(2, 3)
        elif format:
            return quantized_scaled_dot_product_attention(
                mx.array(q), k, v, self.scale, mask, format.group_size, format.bits
            )
        return mx.fast.scaled_dot_product_attention(
            q, k, v, scale=self.scale, mask=mask, sinks=self.sinks
        )

    def compare(self) -> Comparison:
        use, caches = self.use, self.caches(0)
        out = self.ours(self.q.swapaxes(1, 2).flatten(0, 1), caches)
        k, v, *recent = map(use.storage.load, caches)
        k, mask = use.storage.transformed(k), self.mask()
        if (table := self.indices["block_table"]) is not None:
            k, v, *recent = (x[table].flatten(1, 2).swapaxes(1, 2) for x in (k, v, *recent))
        if self.first_recent is not None:
            k, v = (mx.concatenate(list(both), 2) for both in zip((k, v), recent, strict=True))
            is_recent = self.mask(self.first_recent, RECENT + 1)
            mask = mx.concatenate([mask & ~is_recent, mask & is_recent], -1)
        # The queries of all heads that share a KV head are the rows of one product.
        q = mx.concatenate([self.q, self.qv], -1) if use.is_latent else self.q
        k = mx.concatenate([k, v], -1) if use.is_latent else k
        rows = q.astype(mx.float32).reshape(*k.shape[:2], -1, k.shape[3])
        scores = (self.scale * rows @ k.swapaxes(2, 3)).reshape(*self.q.shape[:3], -1)
        scores = mx.where(mask, scores, -mx.inf)
        total = mx.logsumexp(scores, -1, keepdims=True)
        if self.sinks is not None:
            total = mx.logaddexp(total, self.sinks[:, None, None])
        weights = mx.exp(scores - total).reshape(*rows.shape[:3], -1)
        stock = (weights @ v).reshape(*self.q.shape[:3], -1)
        return Comparison([out], [stock.swapaxes(1, 2).flatten(0, 1)])
