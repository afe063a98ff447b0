"""accelerate(paged=True) on small random models: batching, sharing, windows and memory."""

import copy
import pickle

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step, speculative_generate_step
from mlx_lm.models import cache as caches
from mlx_lm.models.cache import make_prompt_cache

from architectures import build, decode, if_reliable, serve, serve_without_a_cache
from helpers import primitives, same_bits
from mlx_fused import accelerate, restore
from paged_caches import PAGED, WINDOWED, agree, blocks_in_use, dequantized, go_on, merged, prompted
from small_models import LAYERS, assert_close, pair, small, tokens
from versions import OLD_MLX_LM


def test_step_is_two_launches_a_layer_on_index_arrays_that_the_layers_share(backend, models):
    model = models[1]
    batch = merged([prompted(model, 20), prompted(model, 3)])
    names = primitives(model(tokens(2, 1), cache=batch))
    assert [names.count(name) for name in ("RopeCache", "PagedAttention")] == [LAYERS] * 2
    assert not {"GatherRows", "WriteSlots", "SliceUpdate", "Less", "Softmax"} & set(names)
    assert batch[0]._append is batch[1]._append


def test_requests_that_join_and_leave_a_batch_are_each_as_if_alone(backend, windowed):
    requests = ((0, 45, 4), (0, 3, 2), (0, 17, 7), (2, 33, 5), (4, 1, 2))
    alone = serve(windowed[0], requests, prefill_batch_size=1, completion_batch_size=1)
    assert_close(serve(windowed[1], requests), alone)


def test_long_padded_prompts_are_right_on_whichever_attention_they_take(device, windowed):
    requests = ((0, 700, 2), (0, 300, 2), (1, 20, 2))
    agree(windowed, lambda model: serve(model, requests, prefill_step_size=400))


@pytest.mark.parametrize("alone", [True, False], ids=["alone", "interleaved"])
def test_long_prompt_is_gathered_only_if_its_blocks_are_apart(backend, windowed, alone):
    gathers = []

    def play(model):
        others, cache, logits = [prompted(model, 20)], make_prompt_cache(model), []
        for seed in range(3):
            logits.append(model(tokens(1, 310, seed), cache=cache))
            gathers.append(primitives(logits[-1]).count("GatherRows"))
            mx.eval(logits)
            others.append(None if alone else prompted(model, 20))
        return mx.stack(logits)

    agree(windowed, play)
    # By the third chunk, the windowed layer has blocks again that it freed.
    assert gathers[3:5] == [0, 2 * LAYERS * (backend != "cpu" and not alone)]


def test_pools_grow_once_for_a_prompt_that_comes_in_chunks(device, models):
    cache, capacities = make_prompt_cache(models[1]), set()

    def note(done, total):
        capacities.add(cache[0]._store.pools.capacity)

    options = {"prefill_step_size": 256, "prompt_progress_callback": note}
    next(generate_step(tokens(1, 1200)[0], models[1], prompt_cache=cache, **options))
    assert len(capacities - {0}) == 1


def test_layer_with_its_own_softmax_is_right_in_a_batch_through_the_gather(backend):
    models = pair("gemma2", PAGED, num_key_value_heads=4)
    agree(models, serve)
    assert decode(models[1])[1]["GatherRows"] == 2 * LAYERS


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", if_reliable("falcon_h1"), "openelm"])
def test_sinks_shared_keys_state_spaces_and_uneven_layers(device, name):
    report = accelerate(model := build(name), paged=True)
    assert report.paged
    assert_close(serve(model), serve_without_a_cache(build(name)), 5e-4)


def test_padding_takes_no_block(device, models):
    batch = merged([make_prompt_cache(models[1]) for _ in range(3)])
    for cache in batch:
        cache.prepare(lengths=[100, 1, 17], right_padding=[0, 99, 83])
    mx.eval(models[1](tokens(3, 100), cache=batch))
    assert blocks_in_use(batch[0]) == 7 + 1 + 2


def test_joining_and_leaving_move_no_keys(models):
    first, second = prompted(models[1], 20), prompted(models[1], 5)
    pools = first[0].state[0]
    batch = merged([first])
    batch[0].extend(merged([second])[0])
    batch[0].extract(0)
    batch[0].filter([1])
    assert first[0].state[0] is pools
    assert blocks_in_use(first[0]) == 3


@pytest.mark.parametrize("trimmed", [0, 3, 22])
def test_copies_share_blocks_and_each_goes_on_as_if_alone(backend, models, trimmed):
    def play(model):
        cache = prompted(model, 37)
        twins = [copy.deepcopy(cache) for _ in range(2)]
        caches.trim_prompt_cache(twins[0], trimmed)
        if model is models[1]:
            assert blocks_in_use(cache[0]) == 3
        return mx.stack([go_on(model, one, seed) for seed, one in enumerate([*twins, cache] * 2)])

    agree(models, play)


def test_window_frees_its_blocks_and_then_cannot_be_trimmed_far(device, windowed):
    cache = prompted(windowed[1], 19)
    for seed in range(30):
        mx.eval(go_on(windowed[1], cache, seed, 5))
    assert [blocks_in_use(layer) for layer in cache] == [6, 11]
    with pytest.raises(ValueError, match="leaves the keys of a whole window, but got 90"):
        cache[0].trim(90)


@pytest.mark.parametrize("changes", [{}, WINDOWED], ids=["plain", "windowed"])
def test_speculative_decoding_gives_the_tokens_of_plain_decoding(device, changes):
    stock, model = pair("llama", PAGED, **changes)
    draft = small("llama", num_hidden_layers=1)
    accelerate(draft, paged=True)
    prompt, count = tokens(1, 5)[0], 60
    got = [token for token, *_ in speculative_generate_step(prompt, model, draft, max_tokens=count)]
    assert got == [token for token, _ in generate_step(prompt, stock, max_tokens=count)]


def test_two_models_have_pools_of_their_own(models):
    others = small("qwen3"), copy.deepcopy(models[1])
    accelerate(others[0], paged=True)
    own = prompted(models[1], 40)
    for other in others:
        cache = prompted(other, 3)
        assert [blocks_in_use(one[0]) for one in (own, cache)] == [3, 1]
        with pytest.raises(ValueError, match="those of two models"):
            merged([own, cache])


def test_caches_stay_usable_after_restore(backend, windowed):
    def play(model):
        batch = merged([prompted(model, 30), prompted(model, 7)])
        restore(model)
        return go_on(model, batch, 0, rows=2)

    agree(windowed, play)
    assert type(make_prompt_cache(windowed[1])[1]) is caches.KVCache


def test_accelerating_again_keeps_the_pools_only_with_the_same_options(models):
    old = prompted(models[1], 5)
    accelerate(models[1], paged=True)
    assert merged([old, prompted(models[1], 2)])[0].offset.tolist() == [5, 2]
    accelerate(models[1])
    assert type(make_prompt_cache(models[1])[0]) is caches.KVCache


@pytest.mark.usefixtures("exact_memory")
def test_memory_is_flat_over_a_thousand_requests_and_comes_back_after_a_large_one(device, models):
    def after(requests):
        for seed in range(requests):
            mx.eval(go_on(models[1], prompted(models[1], 1 + seed % 40), seed, 1))
        mx.synchronize()
        return mx.get_active_memory()

    kept = prompted(models[1], 5)
    first = after(80)
    assert after(1000) <= first + 4096
    large = prompted(models[1], 1500)
    assert after(1) > first + 1e6
    del large
    assert after(3) <= first + 2 * kept[0].nbytes * LAYERS
    assert blocks_in_use(kept[0]) == 1


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_pools_batch_share_and_have_windows_all_at_once(backend, bits):
    stock, model = models = pair(
        "llama", PAGED | {"kv_bits": bits, "kv_group_size": 32}, **WINDOWED
    )
    prefix = prompted(model, 41)
    batch = merged([prefix, copy.deepcopy(prefix), prompted(model, 3)])
    for step in range(3):
        before = [layer.to_dense() for layer in batch]
        got = model(tokens(3, 1, step), cache=batch)
        assert_close(got, stock(tokens(3, 1, step), cache=dequantized(before, batch)))
    full, small_ = (prompted(model, 32)[1].nbytes for model in (pair("llama", PAGED)[1], models[1]))
    recent = full if bits == 4 else 0
    assert small_ == full * (bits + 2) / 32 + recent


@pytest.mark.usefixtures("quantized_matmul")
def test_quantized_pools_give_the_logits_of_the_stock_quantized_cache(device):
    stock, model = pair("qwen3", PAGED | {"kv_bits": 8, "kv_group_size": 32})
    cache = prompted(model, 37)
    dense = [layer.to_dense().to_quantized(32, 8) for layer in cache]
    assert_close(go_on(model, cache, 0), go_on(stock, dense, 0), 5e-3)


@pytest.mark.parametrize("length", [0, 7, 50])
def test_dense_cache_saves_loads_and_goes_on_in_stock_mlx_lm(device, windowed, tmp_path, length):
    stock, model = windowed
    cache = prompted(model, length) if length else make_prompt_cache(model)
    path = str(tmp_path / "cache.safetensors")
    with pytest.raises((AttributeError, TypeError, ValueError), match="to_dense"):
        caches.save_prompt_cache(path, cache)
    assert not list(tmp_path.iterdir())
    if OLD_MLX_LM and not length:
        pytest.skip("this mlx-lm cannot save an empty cache of its own")
    caches.save_prompt_cache(path, [layer.to_dense() for layer in cache])
    loaded = caches.load_prompt_cache(path), pickle.loads(pickle.dumps(cache))
    expected = go_on(model, cache, 0)
    for dense in loaded:
        assert [type(layer) for layer in dense] == [caches.RotatingKVCache, caches.KVCache]
        assert_close(go_on(stock, dense, 0), expected)


def test_dense_batch_goes_on_in_stock_mlx_lm(windowed):
    stock, model = windowed
    batch = merged([prompted(model, 50), prompted(model, 7)])
    dense = [layer.to_dense() for layer in batch]
    assert_close(go_on(stock, dense, 0, rows=2), go_on(model, batch, 0, rows=2))


def test_several_rows_of_tokens_on_one_cache_are_as_in_stock(device, windowed):
    def play(model):
        cache = make_prompt_cache(model)
        return mx.concatenate([model(tokens(3, n), cache=cache) for n in (25, 1, 4)], axis=1)

    agree(windowed, play)


def test_sequence_has_the_same_bits_of_attention_whatever_its_blocks(device, models):
    first = go_on(models[1], prompted(models[1], 40), 0)
    mx.eval(first)
    crowd = [prompted(models[1], 10, seed) for seed in range(5)][::2]
    assert same_bits(go_on(models[1], prompted(models[1], 40), 0), first)
    assert blocks_in_use(crowd[0][0]) == 3


def test_pickle_makes_every_cache_of_a_hybrid_model_one_that_can_be_saved(tmp_path):
    model = build("falcon_h1")
    accelerate(model, paged=True)
    cache, path = prompted(model, 9), str(tmp_path / "cache.safetensors")
    caches.save_prompt_cache(path, pickle.loads(pickle.dumps(cache)))
    assert_close(go_on(model, caches.load_prompt_cache(path), 0), go_on(model, cache, 0))


def test_report_says_which_layers_are_paged_and_why_not():
    assert str(accelerate(small("gemma2"), paged=True)) == (
        "mlx-fused: 2 of 2 attention layers fused, 2 paged, 0 with our attention\n"
        "  2 with stock attention: it does not call stock attention"
    )
    model = small("llama")
    model.make_cache = lambda: [caches.KVCache(), caches.RotatingKVCache(8, keep=2)]
    report = accelerate(model, paged=True)
    assert report.paged == ["model.layers.0.self_attn"]
    assert report.not_paged == {"model.layers.1.self_attn": "its window keeps the first tokens too"}
    assert type(model.make_cache()[1]) is caches.RotatingKVCache
