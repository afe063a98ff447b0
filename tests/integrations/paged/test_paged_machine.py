"""Any use of paged caches, against one of mlx-lm's dense caches for each sequence."""

import copy
import itertools
from dataclasses import dataclass
from unittest import mock

import mlx.core as mx
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from mlx_lm.models.cache import KVCache, RotatingKVCache

from mlx_fused._integrations.mlx_lm.paged import pools
from mlx_fused._integrations.mlx_lm.paged.blocks import BLOCK_SIZE
from mlx_fused._integrations.mlx_lm.paged.model import Pager
from mlx_fused._integrations.mlx_lm.paged.sequences import MARGIN

LAYERS = 2
WHICH = st.integers(0, 7)
COUNTS = st.sampled_from([1, 1, 2, 7, 15, 16, 17, 40])


@dataclass
class Pair:
    paged: list  # A cache for each layer.
    dense: list  # A cache for each sequence. Layer n has its keys plus n, and V is minus K.
    is_batch: bool = False


def keys_of(dense):
    return dense.keys[0, 0, : dense.offset, 0].tolist() if dense.offset else []


class Caches(RuleBasedStateMachine):
    def __init__(self, window):
        super().__init__()
        self.window, self.pager = window, Pager(None)
        self.pairs, self.unread = [], []
        self.numbers = itertools.count(10, 10)  # Each token has its own.

    def pick(self, which):
        return self.pairs[which % len(self.pairs)]

    def fresh(self):
        stock = [RotatingKVCache(self.window) if self.window else KVCache() for _ in range(LAYERS)]
        return Pair(self.pager.page(stock), [KVCache()])

    @initialize()
    def begin(self):
        self.pairs.append(self.fresh())
        self.store = self.pager.stores.get(self.window, None, None)

    @rule()
    def new(self):
        self.pairs.append(self.fresh())

    def write(self, pair, counts, tokens):
        """What it reads is not evaluated, so it may be that its blocks are wanted again first."""
        rows = [[next(self.numbers) for _ in range(tokens)] for _ in counts]
        keys = mx.repeat(mx.array(rows, mx.float32)[:, None, :, None], 2, axis=3)
        earlier = [keys_of(dense) for dense in pair.dense]
        for index, (dense, count) in enumerate(zip(pair.dense, counts, strict=True)):
            if count:
                dense.update_and_fetch(*[keys[index : index + 1, :, :count]] * 2)
        for layer, cache in enumerate(pair.paged):
            mask = cache.make_mask(tokens, return_array=True)
            fetched = cache.update_and_fetch(keys + layer, -keys - layer)
            self.unread.append((layer, fetched, mask, earlier, rows, counts))

    @rule(which=WHICH, tokens=COUNTS)
    def step(self, which, tokens):
        pair = self.pick(which)
        self.write(pair, [tokens] * len(pair.dense), tokens)

    @rule(which=WHICH, lengths=st.lists(COUNTS, min_size=4, max_size=4), chunk=COUNTS)
    def padded_prompts(self, which, lengths, chunk):
        pair = self.pick(which)
        if not pair.is_batch:
            return
        lengths, chunk = [lengths[i % 4] for i in range(len(pair.dense))], max(chunk, 7)
        for cache in pair.paged:
            cache.prepare(lengths=lengths, right_padding=[max(lengths) - n for n in lengths])
        for start in range(0, max(lengths), chunk):
            tokens = min(chunk, max(lengths) - start)
            self.write(pair, [min(max(n - start, 0), tokens) for n in lengths], tokens)
        for cache in pair.paged:
            cache.finalize()

    @rule()
    def read(self):
        """Each real query sees the keys that it would alone, in order."""
        for layer, (keys, values), mask, earlier, rows, counts in self.unread:
            assert mx.array_equal(keys, -values)
            shape = len(rows), 1, len(rows[0]), keys.shape[2]
            seen = mx.broadcast_to(mx.array(True) if mask is None else mask, shape).tolist()
            for index, columns in enumerate((keys[:, 0, :, 1] - layer).tolist()):
                for query in range(counts[index]):
                    expected = earlier[index] + rows[index][: query + 1]
                    got = list(itertools.compress(columns, seen[index][0][query]))
                    assert got == expected[-(self.window or len(expected)) :]
        self.unread.clear()

    @rule(which=WHICH)
    def share(self, which):
        self.pairs.append(copy.deepcopy(self.pick(which)))

    @rule(which=WHICH, tokens=COUNTS)
    def trim(self, which, tokens):
        pair = self.pick(which)
        if pair.is_batch:
            return
        if self.store.ledger.can_trim(pair.paged[0]._batch, min(tokens, pair.dense[0].offset)):
            assert {cache.trim(tokens) for cache in pair.paged} == {pair.dense[0].trim(tokens)}
        else:
            with pytest.raises(ValueError, match="whole window"):
                pair.paged[0].trim(tokens)

    @precondition(lambda self: len(self.pairs) > 1)
    @rule(which=WHICH)
    def drop(self, which):
        del self.pairs[which % len(self.pairs)]

    @rule(chosen=st.lists(WHICH, min_size=1, max_size=3))
    def merge(self, chosen):
        singles = [pair for pair in map(self.pick, chosen) if not pair.is_batch] or [self.fresh()]
        layers = zip(*(pair.paged for pair in singles), strict=True)
        dense = [copy.deepcopy(pair.dense[0]) for pair in singles]
        self.pairs.append(Pair([own[0].merge(list(own)) for own in layers], dense, True))

    @rule(which=WHICH, other=WHICH)
    def join(self, which, other):
        pair, other = self.pick(which), copy.deepcopy(self.pick(other))
        if pair.is_batch and other.is_batch and len(pair.dense) < 5:
            for cache, more in zip(pair.paged, other.paged, strict=True):
                cache.extend(more)
            pair.dense += other.dense

    @rule(which=WHICH, index=WHICH)
    def leave(self, which, index):
        pair = self.pick(which)
        if len(pair.dense) > 1:
            index %= len(pair.dense)
            kept = [i for i in range(len(pair.dense)) if i != index]
            self.pairs.append(Pair([c.extract(index) for c in pair.paged], [pair.dense.pop(index)]))
            for cache in pair.paged:
                cache.filter(kept)

    @rule(which=WHICH)
    def abandon_a_step(self, which):
        """As when the model raises between two layers."""
        pair = copy.deepcopy(self.pick(which))
        pair.paged[0].update_and_fetch(*[mx.ones((len(pair.dense), 1, 20, 2))] * 2)

    @rule(which=WHICH)
    def to_dense(self, which):
        pair = self.pick(which)
        for index, dense in enumerate(pair.dense):
            expected = keys_of(dense)[-(self.window or dense.offset) :]
            stock = pair.paged[0].extract(index).to_dense()
            assert (stock.offset, keys_of(stock)) == (dense.offset, expected)

    @invariant()
    def offsets_agree(self):
        for pair in self.pairs:
            offsets = mx.array(pair.paged[-1].offset).flatten().tolist()
            assert offsets == [dense.offset for dense in pair.dense]

    def teardown(self):
        self.read()
        if self.pairs:
            self.check_blocks()

    def check_blocks(self):
        singles = [
            c.extract(i) for p in self.pairs for c in p.paged[:1] for i in range(len(p.dense))
        ]
        lengths = [min(one.offset, (self.window or one.offset) + MARGIN) for one in singles]
        self.pairs.clear()
        mx.eval(list(self.store.pools.layers.values()))
        mx.synchronize()
        most = sum(-(-n // BLOCK_SIZE) + bool(self.window) for n in lengths)
        assert self.store.blocks_in_use() <= most
        singles.clear()
        assert self.store.blocks_in_use() == 0


@pytest.mark.parametrize("window", [None, 1, 5, 16, 37])
def test_any_use_of_paged_caches_agrees_with_dense_ones(device, window):
    # Pools that are always tight grow and shrink all the time.
    with mock.patch.multiple(pools, _SPARE_BLOCKS=1, _PATIENCE=1):
        options = settings(max_examples=40, stateful_step_count=40)
        run_state_machine_as_test(lambda: Caches(window), settings=options)
