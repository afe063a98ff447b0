"""kv_bits=4 transforms its keys, and keeps the recent tokens exact."""

import copy
from itertools import accumulate, pairwise
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.generate import generate_step, speculative_generate_step
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

from architectures import build
from helpers import distance, primitives
from mlx_fused import PrefixCache, accelerate, cache_stats, to_paged
from mlx_fused._integrations.mlx_lm.startup import gate
from paged_caches import KINDS, WINDOWED, go_on, merged, prompted
from small_models import LAYERS, assert_close, small, tokens

FOUR_BITS = {"paged": True, "kv_bits": 4, "kv_group_size": 32, "tune": False}

# The last bit of a key can move one of its codes by a step. Quantizing moves the logits by 1e-2.
TOLERANCE = 1e-3

MODELS = {
    "plain": small,
    "biases": lambda: small("qwen2"),
    "no RoPE": lambda: build("gpt2", n_embd=128, n_head=4),
    "short windows": lambda: small("llama", **WINDOWED),
    "long windows": lambda: small("llama", **WINDOWED | {"sliding_window": 90}),
    "sinks": lambda: build("gpt_oss", head_dim=32, num_hidden_layers=2),
    "hybrid": lambda: small(KINDS["hybrid"][0], **KINDS["hybrid"][1]),
}


def accelerated(make=small, **options):
    accelerate(model := make(), **FOUR_BITS | options)
    return model


def text(length, seed=0):
    return mx.random.randint(0, 100, (1, length), key=mx.random.key(seed))


def rounded(x):
    return mx.dequantize(*mx.quantize(x, 32, 4, stream=mx.cpu), 32, 4)


def transformed(x):
    signs = np.array([[(-1) ** (i & j).bit_count() for j in range(32)] for i in range(32)])
    return (x.reshape(-1, 32) @ mx.array(signs / 32**0.5, mx.float32)).reshape(x.shape)


def without_a_cache(stock, ids, steps, lost=0):
    """The logits for steps of these sizes. After the first, `lost` tokens are never recent."""
    firsts = []
    for begin, end in pairwise(accumulate(steps, initial=0)):
        for position in range(begin, end):
            first = (begin if end - begin > 16 else position) - 64
            firsts.append(max(first, lost) if begin else first)
    keys, attend = mx.arange(len(firsts)), mx.fast.scaled_dot_product_attention
    is_exact = keys >= mx.array(firsts)[:, None]

    def both(q, k, v, *, mask, **options):
        seen = keys <= keys[:, None] if isinstance(mask, str) else mask
        k = mx.concatenate([k, transformed(rounded(transformed(k)))], 2)
        mask = mx.concatenate([seen & is_exact, seen & ~is_exact], -1)
        return attend(q, k, mx.concatenate([v, rounded(v)], 2), mask=mask, **options)

    with mock.patch.object(mx.fast, "scaled_dot_product_attention", both):
        return stock(ids)


def in_steps(model, ids, steps, cache=None):
    cache, logits = cache or make_prompt_cache(model), []
    for begin, end in pairwise(accumulate(steps, initial=0)):
        logits.append(model(ids[:, begin:end], cache=cache))
        mx.eval(logits)
    return mx.concatenate(logits, 1)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_a_pass_without_a_cache(device, name, compile):
    steps = [7, 130, *[1] * 9, *[4] * 5, 16, 30, 1, 1]
    ids, stock = text(sum(steps)), MODELS[name]()
    report = accelerate(model := MODELS[name](), **FOUR_BITS, compile=compile)
    got, expected = in_steps(model, ids, steps), without_a_cache(stock, ids, steps)
    assert_close(got, expected, TOLERANCE)
    assert distance(got, expected) < distance(got, stock(ids)) / 4
    assert not compile or report.replay.replayed_steps > 0


@settings(max_examples=15)
@given(st.lists(st.integers(1, 18) | st.integers(60, 110), min_size=2, max_size=7))
def test_steps_of_any_sizes_agree_with_a_pass_without_a_cache(steps):
    with mx.stream(mx.cpu):
        ids, make = text(sum(steps)), MODELS["long windows"]
        got = in_steps(accelerated(make), ids, steps)
        assert_close(got, without_a_cache(make(), ids, steps), TOLERANCE)


def test_gpu_s_kernels_agree_with_it_too(emulated):
    steps = [100, 1, 3]
    ids = text(sum(steps))
    got = in_steps(accelerated(), ids, steps)
    assert_close(got, without_a_cache(small(), ids, steps), TOLERANCE)


def test_layer_writes_in_one_launch_and_gathers_nothing(device):
    model = accelerated()
    graph = primitives(model(tokens(1, 1), cache=prompted(model, 100)))
    counts = [graph.count(name) for name in ("RopeCache", "PagedAttention")]
    assert counts == [LAYERS, 2 * LAYERS]
    assert not {"WriteSlots", "GatherRows", "Hadamard"} & set(graph)


@pytest.mark.parametrize("left_out", ["rope_cache", "attention"])
def test_layer_that_is_left_to_stock_gives_the_same(device, monkeypatch, left_out):
    judge = gate.Gate.judge
    monkeypatch.setattr(
        gate.Gate, "judge", lambda *given: "slow" if given[2] == left_out else judge(*given)
    )
    steps, model = [100, 1, 1, 1], accelerated()
    graph = primitives(model(tokens(1, 1), cache=prompted(model, 5)))
    assert {"rope_cache": "WriteSlots", "attention": "GatherRows"}[left_out] in graph
    ids = text(sum(steps))
    assert_close(in_steps(model, ids, steps), without_a_cache(small(), ids, steps), TOLERANCE)


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4"])
def test_step_gives_what_stock_does_on_the_dense_copy(device, name):
    """MLA has the transform in its values, and Gemma 4's last layers use the keys of others."""
    sizes = {"head_dim": 32, "global_head_dim": 64}
    sizes = {"kv_lora_rank": 64, "qk_rope_head_dim": 32} if name == "deepseek_v3" else sizes
    model, stock = accelerated(lambda: build(name, **sizes)), build(name, **sizes)
    cache = prompted(model, 150)
    dense = [one.to_dense() for one in cache]
    got = go_on(model, cache, 0, 1)
    assert "GatherRows" not in primitives(got)
    assert_close(got, go_on(stock, dense, 0, 1), 5e-4)


def test_dense_copy_has_the_last_64_tokens_exact_and_the_others_turned_back(device):
    model, dense = accelerated(), prompted(small(), 150)
    keys, values = (x[:, :, :150] for x in (dense[0].keys, dense[0].values))
    for cache in (prompted(model, 150), to_paged(model, dense)):
        got = cache[0].to_dense()
        assert distance(got.keys[:, :, -64:], keys[:, :, -64:]) < 1e-5
        assert distance(got.values[:, :, -64:], values[:, :, -64:]) < 1e-5
        old = transformed(rounded(transformed(keys[:, :, :-64])))
        assert mx.abs(got.keys[:, :, :-64] - old).mean() < 1e-4
        assert mx.abs(got.values[:, :, :-64] - rounded(values[:, :, :-64])).mean() < 1e-4


@pytest.mark.parametrize("name", ["plain", "long windows"])
def test_each_sequence_of_a_batch_gets_what_it_would_alone(device, name):
    model, lengths = accelerated(MODELS[name]), [140, 3, 40]
    batch = merged([prompted(model, 70), make_prompt_cache(model), prompted(model, 9)])
    alone = [prompted(model, 70), make_prompt_cache(model), prompted(model, 9)]
    for cache in batch:
        cache.prepare(lengths=lengths, right_padding=[140 - n for n in lengths])
    padded = model(tokens(3, 140), cache=batch)
    for cache in batch:
        cache.finalize()
    got = go_on(model, batch, 0, rows=3)
    for row, (length, cache) in enumerate(zip(lengths, alone, strict=True)):
        first = model(tokens(3, 140)[row : row + 1, :length], cache=cache)
        assert_close(padded[row : row + 1, :length], first, TOLERANCE)
        later = [model(tokens(3, 1, step)[row : row + 1], cache=cache) for step in range(3)]
        assert_close(got[row : row + 1], mx.concatenate(later, 1), TOLERANCE)


def test_copies_share_their_blocks_and_do_not_disturb_one_another(device):
    model = accelerated()
    prefix = prompted(model, 100)
    expected = [go_on(model, prompted(model, 100), seed) for seed in range(2)]
    mx.eval(expected)
    mx.synchronize()
    used = cache_stats(model)["used_bytes"]
    copies = [copy.deepcopy(prefix) for _ in range(2)]
    assert cache_stats(model)["used_bytes"] == used == sum(one.nbytes for one in prefix)
    turns = [
        [model(tokens(1, 1, seed + i), cache=copies[seed]) for seed in (0, 1)] for i in range(3)
    ]
    for own, right in zip(zip(*turns, strict=True), expected, strict=True):
        assert distance(mx.concatenate(own, 1), right) == 0


@pytest.mark.parametrize(("trimmed", "lost"), [(1, 0), (16, 0), (50, 112), (120, 80)])
def test_deep_trim_only_leaves_fewer_recent_keys(device, trimmed, lost):
    model, ids = accelerated(), text(205)
    cache, kept = make_prompt_cache(model), 200 - trimmed
    mx.eval(model(mx.concatenate([ids[:, :kept], text(trimmed, 1)], 1), cache=cache))
    assert trim_prompt_cache(cache, trimmed) == trimmed
    got = in_steps(model, ids[:, kept:], [1] * 5, cache)
    expected = without_a_cache(small(), ids[:, : kept + 5], [kept, *[1] * 5], lost)
    assert_close(got, expected[:, kept:], TOLERANCE)


@pytest.mark.parametrize("name", ["plain", "long windows", "hybrid"])
def test_drafting_gives_the_log_probabilities_of_plain_decoding(device, name):
    model, prompt = accelerated(MODELS[name], compile=True), text(120)[0]
    draft = accelerated(lambda: small(num_hidden_layers=1))
    plain = list(generate_step(prompt, model, max_tokens=30))
    drafted = list(
        speculative_generate_step(prompt, model, draft, max_tokens=30, num_draft_tokens=3)
    )
    assert [step[0] for step in drafted] == [step[0] for step in plain]
    assert_close(*(mx.stack([step[1] for step in own]) for own in (drafted, plain)), TOLERANCE)


@pytest.mark.parametrize(
    ("name", "shared", "lost"),
    [("plain", 200, 0), ("plain", 190, 0), ("plain", 70, 70), ("hybrid", 200, 0)],
)
def test_prefix_has_its_recent_keys_near_its_end(device, name, shared, lost):
    model, prefixes, ids = accelerated(MODELS[name]), PrefixCache(), text(200)
    mx.eval(model(ids, cache=(cache := make_prompt_cache(model))))
    prefixes.insert_cache("", ids[0].tolist(), cache)
    asked = mx.concatenate(
        [ids[:, :shared], (ids[:, shared - 1 : shared] + 1 + tokens(1, 5)) % 100], 1
    )
    found, rest = prefixes.fetch_nearest_cache("", asked[0].tolist())
    assert len(rest) == 5
    expected = without_a_cache(MODELS[name](), asked, [shared, 5], lost)[:, shared:]
    assert_close(model(mx.array([rest]), cache=found), expected, TOLERANCE)


def test_long_conversation_keeps_recent_keys_only_at_its_last_ends(device):
    model, prefixes, ids = accelerated(), PrefixCache(), text(2000)
    cache = make_prompt_cache(model)
    for end in range(200, 2001, 200):
        mx.eval(model(ids[:, end - 200 : end], cache=cache))
        prefixes.insert_cache("", ids[0, :end].tolist(), cache)
    one_end = sum(one.nbytes for one in cache)
    del cache
    mx.synchronize()
    assert one_end < prefixes.nbytes == cache_stats(model)["used_bytes"] < 1.3 * one_end


@pytest.mark.parametrize("sequences", [1, 3])
def test_4000_tokens_take_at_most_a_third_of_16_bits(device, sequences):
    def memory(**options):
        model = small(head_dim=64, num_attention_heads=1, num_key_value_heads=1)
        model.set_dtype(mx.bfloat16)
        accelerate(model, paged=True, **options)
        requests = [make_prompt_cache(model) for _ in range(sequences)]
        for cache in (one for request in requests for one in request):
            for length in (2048, 1949):
                cache.update_and_fetch(*[mx.ones((1, 1, length, 64), mx.bfloat16)] * 2)
        batch = merged(requests)
        del requests, cache
        mx.eval(go_on(model, batch, 0, rows=sequences))
        mx.synchronize()
        return cache_stats(model)

    four, sixteen = memory(kv_bits=4), memory()
    assert all(four[key] < sixteen[key] / 3 for key in ("used_bytes", "pool_bytes"))


def test_step_that_fails_leaves_the_recent_keys_as_they_were(device):
    model = accelerated()
    cache, expected = prompted(model, 100), go_on(model, prompted(model, 100), 0)
    for length in (1, 200):
        with (
            mock.patch.object(type(model.model.norm), "__call__", side_effect=KeyError),
            pytest.raises(KeyError),
        ):
            model(tokens(1, length, 5), cache=cache)
    assert distance(go_on(model, cache, 0), expected) == 0
