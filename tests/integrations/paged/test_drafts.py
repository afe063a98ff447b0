"""mlx-lm's speculative decoding, where taking drafts back is hard."""

import copy

import mlx.core as mx
import pytest
from mlx_lm.generate import speculative_generate_step
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

from paged_caches import PAGED, WINDOWED, go_on, pair_of, prompted
from servers import logprobs_without_a_cache, shaken, words
from small_models import assert_close, pair, tokens


@pytest.mark.parametrize("are_given", [False, True])
@pytest.mark.parametrize("kind", ["windowed", "shared keys"])
def test_drafting_past_the_window_gives_the_right_probabilities(device, kind, are_given):
    (stock, model), draft, prompt = pair_of(kind), shaken(pair_of(kind)[1], 0.5), words(10, 0)
    caches, drafts = make_prompt_cache(model), make_prompt_cache(draft)
    given = {"prompt_cache": copy.copy(caches + drafts)} if are_given else {}
    steps = speculative_generate_step(
        mx.array(prompt), model, draft, max_tokens=130, num_draft_tokens=4, **given
    )
    reply, logprobs, were_drafted = zip(*steps, strict=True)
    assert_close(mx.stack(logprobs), logprobs_without_a_cache(stock, prompt, list(reply)), 1e-3)
    assert 0 < sum(were_drafted) < 125
    assert abs(drafts[0].offset - caches[0].offset) <= 1


@pytest.mark.parametrize("length", [200, 207, 208])
def test_window_gives_back_its_last_64_tokens_however_they_came(length):
    stock, model = pair_of("windowed")
    cache = prompted(model, length)
    mx.eval(go_on(model, cache, 0, steps=64))
    assert trim_prompt_cache(cache, 64) == 64
    whole = mx.concatenate([tokens(1, length), tokens(1, 3, 1)], axis=1)
    assert_close(model(whole[:, -3:], cache=cache), stock(whole)[:, -3:], 1e-3)


def test_step_after_a_trim_that_only_some_layers_took_is_refused():
    model = pair("llama", PAGED, **WINDOWED | {"layer_types": WINDOWED["layer_types"][::-1]})[1]
    cache = prompted(model, 200)
    mx.eval(go_on(model, cache, 0))
    with pytest.raises(ValueError, match="whole window"):
        trim_prompt_cache(cache, 150)
    with pytest.raises(ValueError, match=r"different numbers of tokens, \[53, 203\]"):
        go_on(model, cache, 0)


def test_caches_that_would_be_split_in_the_wrong_place_are_refused():
    model, draft = pair_of("shared keys")[1], pair_of("shared keys")[1]
    caches = [*make_prompt_cache(model), *make_prompt_cache(draft)]
    with pytest.raises(ValueError, match="paged caches of another among its own"):
        next(speculative_generate_step(mx.array(words(9, 0)), model, draft, prompt_cache=caches))
