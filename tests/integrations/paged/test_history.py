"""Gated delta layers give their last tokens back, as if they had never seen them."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models import cache as caches
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

from architectures import build, if_reliable
from mlx_fused import accelerate, restore, to_paged
from paged_caches import KINDS, go_on, merged, pair_of, prompted
from servers import logprobs_without_a_cache, shaken, words
from small_models import assert_close, pair, tokens


@pytest.fixture(scope="module")
def models():
    return pair_of("hybrid")


def feed(model, cache, sequence, count):
    new = [(7 * len(sequence) + 13 * i + sum(sequence)) % 100 for i in range(count)]
    sequence += new
    return model(mx.array([new]), cache=cache)


def assert_goes_on_rightly(stock, model, cache, sequence):
    got = feed(model, cache, sequence, 2)
    assert_close(got, stock(mx.array([sequence]))[:, -2:], 1e-3)


@pytest.mark.parametrize("steps", [[16], [1] * 16, [5, 1, 7, 3]], ids=["one", "single", "mixed"])
@pytest.mark.parametrize("count", [0, 1, 7, 15, 16])
@pytest.mark.parametrize("prompt", [0, 300])
def test_any_of_the_last_16_tokens_can_be_taken_back(models, steps, count, prompt):
    (stock, model), sequence = models, []
    cache = make_prompt_cache(model)
    for length in filter(None, [prompt, *steps]):
        mx.eval(feed(model, cache, sequence, length))
    assert trim_prompt_cache(cache, count) == count
    assert_goes_on_rightly(stock, model, cache, sequence[: len(sequence) - count])


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 1, 2, 5, 16, 20]), st.integers(0, 16), st.booleans()),
        max_size=12,
    )
)
def test_steps_and_trims_in_any_order_keep_at_most_three_states(models, rounds):
    (stock, model), sequence, fresh = models, [], 0
    cache = make_prompt_cache(model)
    for length, count, copies in rounds:
        feed(model, cache, sequence, length)
        count = min(count, fresh := min(fresh + length, 16))
        cache = copy.deepcopy(cache) if copies else cache
        assert trim_prompt_cache(cache, count) == count
        sequence, fresh = sequence[: len(sequence) - count], fresh - count
    assert_goes_on_rightly(stock, model, cache, sequence)
    own = sum(x.nbytes for x in cache[0].cache)
    assert own < cache[0].nbytes <= 4 * own + 64 * 128 * 4


@pytest.mark.parametrize(
    "name", [*map(if_reliable, ["qwen3_5_moe", "qwen3_next", "olmo_hybrid", "kimi_linear"])]
)
def test_drafting_on_a_hybrid_gives_the_tokens_of_a_pass_without_a_cache(device, name):
    stock, model, draft, prompt = build(name), build(name), shaken(build(name), 0.15), words(10, 0)
    for one in (model, draft):
        accelerate(one, paged=True, tune=False)
    steps = speculative_generate_step(
        mx.array(prompt), model, draft, max_tokens=40, num_draft_tokens=4
    )
    reply, logprobs, were_drafted = zip(*steps, strict=True)
    expected = logprobs_without_a_cache(stock, prompt, list(reply))
    assert list(reply) == expected.argmax(-1).tolist()
    assert_close(mx.stack(logprobs), expected, 1e-3)
    assert 0 < sum(were_drafted) < 31


def test_layer_that_no_rule_fits_gives_tokens_back_too(monkeypatch):
    monkeypatch.setattr(mx.fast, "rms_norm", lambda x, *_: mx.tanh(x))
    (stock, model), sequence = pair_of("hybrid"), []
    assert accelerate(model, paged=True).rules["gated_delta"] == 0
    feed(model, cache := make_prompt_cache(model), sequence, 9)
    assert trim_prompt_cache(cache, 4) == 4
    assert_goes_on_rightly(stock, model, cache, sequence[:5])


@pytest.mark.parametrize(("steps", "count"), [([300], 1), ([300, 2], 3), ([1] * 60, 50), ([4], -1)])
def test_trim_beyond_what_is_kept_is_refused_and_changes_nothing(models, steps, count):
    (stock, model), sequence = models, []
    cache = make_prompt_cache(model)
    for length in steps:
        feed(model, cache, sequence, length)
    with pytest.raises(ValueError, match=r"trim needs a count from 0 to \d+ for this gated delta"):
        trim_prompt_cache(cache, count)
    assert_goes_on_rightly(stock, model, cache, sequence)


def test_another_thread_can_go_on_after_a_trim(models):
    (stock, model), sequence = models, []
    cache = make_prompt_cache(model)

    def begin():
        mx.eval(feed(model, cache, sequence, 9))
        return trim_prompt_cache(cache, 4)

    with ThreadPoolExecutor(1) as other:
        assert other.submit(begin).result() == 4
        assert_goes_on_rightly(stock, model, cache, sequence[:5])


@pytest.mark.parametrize("was_dense", [False, True])
def test_step_after_a_trim_that_only_the_attention_took_is_refused(models, was_dense):
    stock, model = models
    cache = to_paged(model, prompted(stock, 300)) if was_dense else prompted(model, 300)
    with pytest.raises(ValueError, match="gated delta layer"):
        trim_prompt_cache(cache[::-1], 5)
    with pytest.raises(ValueError, match=r"different numbers of tokens, \[295, 300\]"):
        go_on(models[1], cache, 0)


def test_tokens_that_came_by_another_way_are_not_taken_back_wrongly():
    model = pair_of("hybrid")[1]
    cache, other = prompted(model, 5), prompted(model, 5, seed=1)
    other[0].state = copy.deepcopy(cache[0].state)
    restore(model)
    go_on(model, cache, 0)
    for one in (cache, other):
        with pytest.raises(ValueError, match="from 0 to 0"):
            trim_prompt_cache(one, 1)


def test_step_that_raises_leaves_the_history_as_it_was(models, monkeypatch):
    (stock, model), sequence = models, []
    feed(model, cache := make_prompt_cache(model), sequence, 6)
    with monkeypatch.context() as patch:
        patch.setattr(
            type(model.model.norm),
            "__call__",
            lambda self, x: 1 / (self is not model.model.norm) * x,
        )
        with pytest.raises(ZeroDivisionError):
            feed(model, cache, [], 3)
    assert trim_prompt_cache(cache, 2) == 2
    assert_goes_on_rightly(stock, model, cache, sequence[:4])


def test_caches_stay_mlx_lm_s_own_to_batches_files_and_its_prompt_cache(models, tmp_path):
    (stock, model), sequence = models, []
    feed(model, cache := make_prompt_cache(model), sequence, 6)
    assert type(cache[0]) is caches.ArraysCache
    unpaged = make_prompt_cache(pair(KINDS["hybrid"][0], **KINDS["hybrid"][1])[1])
    for plain in (unpaged[0], merged([cache, cache])[0], pickle.loads(pickle.dumps(cache[0]))):
        assert not plain.is_trimmable()
        assert not hasattr(plain, "trim")

    kept = caches.LRUPromptCache()
    kept.insert_cache("key", sequence, copy.deepcopy(cache))
    assert kept.fetch_nearest_cache("key", [*sequence[:3], 99])[0] is None

    caches.save_prompt_cache(
        path := str(tmp_path / "saved.safetensors"), [cache[0], cache[1].to_dense()]
    )
    loaded = to_paged(model, caches.load_prompt_cache(path))
    model(tokens(1, 3), cache=loaded)
    assert trim_prompt_cache(loaded, 3) == 3
    assert_goes_on_rightly(stock, model, loaded, sequence)
