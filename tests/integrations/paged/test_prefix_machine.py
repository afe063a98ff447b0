"""Any use of a PrefixCache under a tight budget.

A token's key, and the recurrent state after it, are a digest of all tokens up to it. So whatever a
lookup takes from another sequence, or from a block that was dealt out again, shows.
"""

from dataclasses import dataclass
from itertools import accumulate
from unittest import mock

import mlx.core as mx
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from mlx_fused import PrefixCache
from mlx_fused._integrations.mlx_lm.paged import pools, step
from mlx_fused._integrations.mlx_lm.paged.batches import Batching
from mlx_fused._integrations.mlx_lm.paged.blocks import BLOCK_SIZE, blocks_for
from mlx_fused._integrations.mlx_lm.paged.model import Pager
from mlx_fused._integrations.mlx_lm.paged.prefixes.tree import common_length

WHICH = st.integers(0, 11)
COUNTS = st.sampled_from([1, 2, 15, 16, 17, 40, 110])
BLOCK, STATE = BLOCK_SIZE * 2 * 4, 64 * 4  # In bytes.


def digests(tokens):
    return list(accumulate(tokens, lambda last, token: (31 * last + token) % 100_003))


@dataclass
class Request:
    tokens: list
    caches: list
    hold: object = None


class Prefixes(RuleBasedStateMachine):
    def __init__(self, window, is_recurrent, blocks, format=None):
        super().__init__()
        self.window, self.is_recurrent = window, is_recurrent
        self.pager, self.prefixes = Pager(format), PrefixCache(1000)
        # Quantizing a row of one number keeps it, to within the rounding of float32.
        self.size = 32 if format else 1
        self.block = BLOCK * self.size
        self.budget = self.pager.stores.budget
        self.budget.limit = blocks * self.block
        self.pager.stores.footprint.state_bytes = STATE * is_recurrent
        self.running, self.seen = [], [[]]
        self.kept = []  # What must still be there, since it has not had to give way.
        self.has_trimmed = False  # Then a window may have gaps, and serves only at its end.

    def fresh(self):
        stock = [KVCache(), RotatingKVCache(self.window) if self.window else KVCache()]
        return self.pager.page(stock + [ArraysCache(1)] * self.is_recurrent)

    def write(self, request, more):
        """As a model would. Returns False if there is no room, which changes nothing."""
        keys = digests(request.tokens + more)
        new = mx.array(keys[-len(more) :], mx.float32).reshape(1, 1, -1, 1)
        new = mx.repeat(new, self.size, 3)

        def call(*_):
            fetched = [cache.update_and_fetch(new, -new) for cache in request.caches[:2]]
            for state in request.caches[2:]:
                assert not request.tokens or state[0][0, 0].item() == keys[-len(more) - 1]
                state[0] = mx.full((1, STATE // 4), keys[-1], mx.float32)
            return fetched

        try:
            fetched = step.run(call, (None, mx.array([more])), {}, request.caches, Batching.STOCK)
        except MemoryError:
            self.check_that_it_was_full(len(more))
            return False
        for (k, v), window in zip(fetched, (None, self.window), strict=True):
            expected = keys[-(window - 1 + len(more)) :] if window else keys
            assert k[0, 0, :, -1].round().tolist() == (-v)[0, 0, :, -1].round().tolist() == expected
        request.tokens = request.tokens + more
        self.seen.append(request.tokens)
        return True

    def check_that_it_was_full(self, more):
        """A request holds its own blocks, and those and the states of its prefix."""
        assert len(self.prefixes) == 0
        blocks = sum(4 * blocks_for(len(one.tokens)) + 4 for one in self.running)
        states = self.budget.state_bytes()
        assert 1.25 * (blocks + 2 * blocks_for(more) + 2) * self.block + states > self.budget.limit

    @rule(which=WHICH, shared=st.sampled_from([0, 1, 16, 33, 100, 1000]), more=COUNTS, token=WHICH)
    def arrive(self, which, shared, more, token):
        prompt = self.seen[-1 - which % len(self.seen)][:shared] + [1 + token % 3] * more
        caches, rest = self.prefixes.fetch_nearest_cache("", prompt)
        reused = len(prompt) - len(rest)
        assert rest == prompt[reused:] != []
        if self.budget.limit > 1000 * self.block:
            matches = [(common_length(one, prompt[:-1]), len(one)) for one in self.kept]
            if self.is_recurrent or (self.window and self.has_trimmed):
                matches = [(n, n) for n, whole in matches[-1:] if n == whole]
            assert reused >= max(matches, default=(0, 0))[0]
        self.running.append(request := Request(prompt[:reused], caches or self.fresh()))
        del caches
        if not self.write(request, rest):
            self.running.pop()

    @precondition(lambda self: self.running)
    @rule(which=WHICH, more=COUNTS, token=WHICH)
    def go_on(self, which, more, token):
        self.write(self.running[which % len(self.running)], [1 + token % 3] * more)

    @precondition(lambda self: self.running)
    @rule(which=WHICH, kind=st.sampled_from([None, "system", "user"]))
    def publish(self, which, kind):
        one = self.running[which % len(self.running)]
        earlier, one.hold = one.hold, self.prefixes.hold("", one.tokens, one.caches, kind)
        self.prefixes.release(earlier)
        self.kept.append(one.tokens)

    @precondition(lambda self: self.running)
    @rule(which=WHICH, hangs_up=st.sampled_from([False, False, False, True]))
    def leave(self, which, hangs_up):
        one = self.running.pop(which % len(self.running))
        if not hangs_up:
            self.prefixes.insert_cache("", one.tokens, one.caches)
            self.kept.append(one.tokens)
        self.prefixes.release(one.hold)

    @rule(sequences=st.integers(0, 5), blocks=st.integers(0, 60))
    def trim(self, sequences, blocks):
        self.prefixes.trim_to(n_sequences=sequences, n_bytes=blocks * self.block)
        self.kept, self.has_trimmed = [], True
        assert len(self.prefixes) <= sequences
        assert any(one.hold for one in self.running) or self.prefixes.nbytes <= blocks * self.block

    @invariant()
    def is_within_the_budget(self):
        stats = self.budget.stats()
        assert stats["used_bytes"] <= stats["pool_bytes"] <= stats["limit_bytes"]

    def teardown(self):
        while self.running:
            self.prefixes.release(self.running.pop().hold)
        mx.synchronize()
        assert self.budget.stats()["used_bytes"] == self.prefixes.nbytes
        self.prefixes.trim_to(n_sequences=0)
        assert self.budget.stats()["used_bytes"] == 0


@pytest.mark.parametrize("blocks", [60, 10_000])
@pytest.mark.parametrize("layers", [(None, False), (5, False), (None, True), (37, True)], ids=str)
@pytest.mark.parametrize(
    "format",
    [None, pytest.param(pools.Format(4, 32), marks=pytest.mark.long)],
    ids=["plain", "4 bits"],
)
def test_lookups_are_right_and_memory_is_bounded_whatever_is_evicted(
    device, layers, blocks, format
):
    with mock.patch.multiple(pools, _SPARE_BLOCKS=1, _PATIENCE=1), mock.patch("gc.collect"):
        options = settings(max_examples=25, stateful_step_count=50, phases=[Phase.generate])
        run_state_machine_as_test(lambda: Prefixes(*layers, blocks, format), settings=options)
