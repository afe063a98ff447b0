"""PrefixCache. What it finds is held to a pass without a cache."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache

from mlx_fused import PrefixCache, accelerate, cache_stats
from paged_caches import KINDS, TOKEN, merged, pair_of, prompted
from servers import words
from small_models import assert_close


class Agent:
    """Uses a prompt cache as mlx-lm's server does."""

    def __init__(self, models, prefixes=None):
        self.stock, self.model = models
        self.prefixes = PrefixCache() if prefixes is None else prefixes

    def run(self, prompt, key="", **options):
        """Returns how many tokens were reused."""
        caches, rest = self.prefixes.fetch_nearest_cache(key, prompt)
        assert rest == prompt[len(prompt) - len(rest) :]
        caches = caches or make_prompt_cache(self.model)
        logits = self.model(mx.array([rest]), cache=caches)
        assert_close(logits, self.stock(mx.array([prompt]))[:, -len(rest) :], 1e-3)
        self.prefixes.insert_cache(key, prompt, caches, **options)
        return len(prompt) - len(rest)

    def cached(self, prompt):
        return len(prompt) + 1 - len(self.prefixes.fetch_nearest_cache("", [*prompt, 0])[1])


@pytest.mark.parametrize("kind", ["dense", "windowed", "shared keys"])
def test_any_prefix_of_an_earlier_sequence_is_found(device, kind):
    agent, first = Agent(pair_of(kind), PrefixCache(100)), words(200, 0)
    assert agent.run(first) == 0
    for shared in (1, 15, 16, 17, 100, 199, 200):
        assert agent.run([*first[:shared], 0, *words(30, shared)]) == shared
    assert [agent.run(first[:length]) for length in (1, 16, 17, 200)] == [0, 15, 16, 199]


def test_recurrent_model_goes_on_from_the_last_state_before_the_fork(device):
    agent, first = Agent(pair_of("hybrid")), words(200, 0)
    assert [agent.run(first[:length]) for length in (50, 120, 200)] == [0, 50, 120]
    assert [agent.run([*first[:shared], 0, 1]) for shared in (49, 50, 150, 200)] == [
        0,
        50,
        120,
        200,
    ]


def test_caller_can_go_on_with_caches_that_it_has_inserted():
    agent, prompt = Agent(pair_of("hybrid")), words(40, 0)
    caches = make_prompt_cache(agent.model)
    agent.model(mx.array([prompt]), cache=caches)
    agent.prefixes.insert_cache("", prompt, caches)
    mx.eval(agent.model(mx.array([words(9, 1)]), cache=caches))
    assert agent.run(prompt + words(9, 2)) == 40


def test_caches_that_lack_the_last_token_are_kept_for_those_that_they_have(models):
    agent, prompt = Agent(models), words(40, 0)
    caches = make_prompt_cache(agent.model)
    agent.model(mx.array([prompt[:-1]]), cache=caches)
    agent.prefixes.insert_cache("", prompt, caches)
    assert agent.run(prompt + words(9, 2)) == 39


def test_prefix_that_was_computed_twice_is_held_once(models):
    model, prefixes, prefix = models[1], PrefixCache(), words(160, 0)
    for seed in range(3):
        prompt, caches = prefix + words(16, seed), make_prompt_cache(model)
        mx.eval(model(mx.array([prompt]), cache=caches))
        prefixes.insert_cache("", prompt, caches)
    del caches
    mx.synchronize()
    assert prefixes.nbytes == cache_stats(model)["used_bytes"] == (160 + 3 * 16) * TOKEN
    assert len(prefixes) == 3


def test_statistics_count_the_tokens_that_were_looked_up(models):
    agent = Agent(models)
    reused = [agent.run(words(length, 0)) for length in (30, 50)]
    stats = cache_stats(agent.model)
    assert (reused, stats["prompt_tokens"], stats["reused_tokens"]) == ([0, 30], 80, 30)


def test_other_key_or_other_tokens_with_the_same_hash_share_nothing(models):
    agent, prompt = Agent(models), words(40, 0)
    assert [agent.run(prompt, key) for key in ("a", "b", "a")] == [0, 0, 39]
    twin = [token + 2**61 - 1 for token in prompt]
    assert hash(tuple(twin)) == hash(tuple(prompt))
    assert agent.prefixes.fetch_nearest_cache("a", twin) == (None, twin)


def test_caches_of_another_format_take_the_place_of_all_that_a_key_had(models):
    agent = Agent(models)
    agent.run(words(40, 0))
    accelerate(agent.model, paged=True, kv_bits=8, kv_group_size=32)
    agent.prefixes.insert_cache("", words(40, 1), prompted(agent.model, 40))
    assert [agent.cached(words(40, seed)) for seed in (0, 1)] == [0, 40]


def test_least_recently_used_goes_first_and_system_prompts_last(models):
    agent = Agent(models, PrefixCache(3))
    agent.run(words(20, 0), cache_type="system")
    for seed in (1, 2, 1, 3):
        agent.run(words(20, seed))
    assert [agent.cached(words(20, seed)) for seed in range(4)] == [20, 20, 0, 20]
    assert agent.prefixes.stats_by_type()["system"] == {"n_sequences": 1, "n_bytes": 32 * TOKEN}


@pytest.mark.parametrize("kind", KINDS)
def test_limits_hold_and_trimming_to_nothing_frees_all(kind):
    agent = Agent(pair_of(kind), PrefixCache(100, 300 * TOKEN))
    for seed in range(8):
        agent.run(words(50, seed % 2) + words(60, seed))
        assert 0 < agent.prefixes.nbytes <= 300 * TOKEN
    agent.prefixes.trim_to(n_sequences=1)
    assert len(agent.prefixes) == 1
    agent.prefixes.trim_to(n_bytes=0)
    mx.synchronize()
    assert (len(agent.prefixes), cache_stats(agent.model)["used_bytes"]) == (0, 0)


def test_caches_that_are_not_paged_are_kept_whole(models):
    agent = Agent((models[0], models[0]))
    assert [agent.run(words(length, 0)) for length in (30, 50, 40, 50)] == [0, 30, 38, 48]


def test_prompt_cache_of_mlx_lm_does_not_trim_a_window_too_far(windowed):
    agent = Agent(windowed, LRUPromptCache(1))
    agent.run(words(200, 0))
    agent.run(words(201, 0))
    assert agent.run([*words(50, 0), 0]) == 0


def test_batch_or_unknown_kind_is_refused_and_nothing_is_kept(models):
    prefixes, cache = PrefixCache(), prompted(models[1], 9)
    with pytest.raises(ValueError, match="one sequence, but got a batch of 2"):
        prefixes.insert_cache("", words(9, 0), merged([cache, cache]))
    with pytest.raises(ValueError, match="cache_type must be one of"):
        prefixes.insert_cache("", words(9, 0), cache, cache_type="tool")
    assert len(prefixes) == 0
