"""accelerate(paged=True) on small random models: sharing, batching, failures and memory."""

import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step, speculative_generate_step
from mlx_lm.models import cache as caches
from mlx_lm.models.cache import make_prompt_cache

from architectures import build, decode, serve
from helpers import distance, primitives, same_bits
from mlx_fused import accelerate, restore
from mlx_fused._integrations.mlx_lm.paged import blocks, sequences
from small_models import LAYERS, assert_close, pair, small, tokens

PAGED = {"paged": True}
WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def no_collector():
    """A cache has to free its blocks when it is dropped, and not at the next collection."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def models():
    return pair("qwen3", PAGED)


@pytest.fixture
def windowed():
    return pair("llama", PAGED, **WINDOWED)


def prompted(model, length, seed=0):
    cache = make_prompt_cache(model)
    mx.eval(model(tokens(1, length, seed), cache=cache))
    return cache


def go_on(model, cache, seed, steps=3, rows=1):
    logits = [model(tokens(rows, 1, seed + step), cache=cache) for step in range(steps)]
    return mx.concatenate(logits, axis=1)


def merged(requests):
    return [layer[0].merge(list(layer)) for layer in zip(*requests, strict=True)]


def blocks_in_use(cache):
    """In the pools that this layer's cache uses."""
    mx.synchronize()
    return cache._store.blocks_in_use()


def agree(models, play, tolerance=1e-4):
    expected, got = map(play, models)
    assert_close(got, expected, tolerance)


def test_step_is_two_launches_a_layer_on_index_arrays_that_the_layers_share(backend, models):
    model = models[1]
    batch = merged([prompted(model, 20), prompted(model, 3)])
    names = primitives(model(tokens(2, 1), cache=batch))
    assert [names.count(name) for name in ("RopeCache", "PagedAttention")] == [LAYERS] * 2
    assert not {"GatherRows", "WriteSlots", "SliceUpdate", "Less", "Softmax"} & set(names)
    assert batch[0]._step is batch[1]._step


def test_requests_that_join_and_leave_a_batch_are_each_as_if_alone(backend, windowed):
    requests = ((0, 45, 4), (0, 3, 2), (0, 17, 7), (2, 33, 5), (4, 1, 2))
    alone = serve(windowed[0], requests, prefill_batch_size=1, completion_batch_size=1)
    assert_close(serve(windowed[1], requests), alone)


def test_long_padded_prompts_are_right_on_whichever_attention_they_take(device, windowed):
    requests = ((0, 700, 2), (0, 300, 2), (1, 20, 2))
    agree(windowed, lambda model: serve(model, requests, prefill_step_size=400))


@pytest.mark.parametrize("alone", [True, False], ids=["alone", "interleaved"])
def test_long_prompt_is_gathered_only_if_its_blocks_are_apart(device, windowed, alone):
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
    assert gathers[3:5] == [0, 2 * LAYERS * (device == "gpu" and not alone)]


def test_long_prompt_of_a_dropped_cache_is_right_though_others_want_its_blocks(device, models):
    def play(model):
        room = prompted(model, 900)
        caches.trim_prompt_cache(room, 500)
        cache = make_prompt_cache(model)
        logits = model(tokens(1, 300), cache=cache)
        mx.eval([layer.state for layer in cache])  # Everything but the last layer's attention.
        del cache
        prompted(model, 100, 1)
        return logits

    agree(models, play)


@pytest.mark.parametrize("plentiful", [True, False])
def test_prompt_takes_the_growth_of_pools_along_only_if_memory_is_plentiful(
    device, models, monkeypatch, plentiful
):
    monkeypatch.setattr(mx, "get_memory_limit", lambda: 2**60 if plentiful else 0)
    copies = []

    def play(model):
        cache = prompted(model, 20)
        logits = model(tokens(1, 400), cache=cache)
        copies.append(primitives(logits).count("Concatenate"))
        return logits

    agree(models, play)
    assert copies[1] == 2 * LAYERS * plentiful


def test_layer_with_its_own_softmax_is_right_in_a_batch_through_the_gather(backend):
    models = pair("gemma2", PAGED, num_key_value_heads=4)
    agree(models, serve)
    assert decode(models[1])[1]["GatherRows"] == 2 * LAYERS


@pytest.mark.parametrize("name", ["gpt_oss", "gemma3n", "gemma4", "falcon_h1", "openelm"])
def test_sinks_shared_keys_state_spaces_and_uneven_layers(device, name):
    models = build(name), build(name)
    assert accelerate(models[1], paged=True).paged
    agree(models, serve)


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


@pytest.mark.parametrize("queue", [mx.async_eval, lambda _: None], ids=["queued", "not evaluated"])
def test_step_of_a_dropped_cache_is_right_though_others_want_its_blocks(device, models, queue):
    def play(model):
        kept, logits = prompted(model, 1), []
        for seed in range(12):
            logits.append(go_on(model, prompted(model, 30, seed), seed, 1))
            queue(logits[-1])
        return mx.stack([*logits, go_on(model, kept, 0, 1)])

    agree(models, play)


def test_window_frees_its_blocks_and_then_cannot_be_trimmed(device, windowed):
    cache = prompted(windowed[1], 19)
    assert caches.can_trim_prompt_cache(cache)
    for seed in range(20):
        mx.eval(go_on(windowed[1], cache, seed, 5))
    assert [blocks_in_use(layer) for layer in cache] == [2, 8]
    assert not caches.can_trim_prompt_cache(cache)
    with pytest.raises(ValueError, match="leaves the keys of a whole window, but got 30"):
        cache[0].trim(30)


@pytest.mark.parametrize("changes", [{}, WINDOWED], ids=["plain", "windowed"])
def test_speculative_decoding_gives_the_tokens_of_plain_decoding(device, changes):
    stock, model = pair("llama", PAGED, **changes)
    draft = small("llama", num_hidden_layers=1)
    accelerate(draft, paged=True)
    prompt, count = tokens(1, 5)[0], 60
    got = [token for token, *_ in speculative_generate_step(prompt, model, draft, max_tokens=count)]
    assert got == [token for token, _ in generate_step(prompt, stock, max_tokens=count)]


def test_two_models_have_pools_of_their_own(models):
    others = small("qwen3"), copy.deepcopy(models[1]), pickle.loads(pickle.dumps(models[1]))
    accelerate(others[0], paged=True)
    own = prompted(models[1], 40)
    for other in others:
        cache = prompted(other, 3)
        assert [blocks_in_use(one[0]) for one in (own, cache)] == [3, 1]
        with pytest.raises(ValueError, match="those of two models"):
            merged([own, cache])


@pytest.mark.parametrize("order", [1, -1])
def test_batch_of_paged_and_stock_caches_is_refused(windowed, order):
    for layer in zip(*[prompted(model, 3) for model in windowed][::order], strict=True):
        with pytest.raises((ValueError, AttributeError), match="both paged caches and others"):
            layer[0].merge(list(layer)).extend(layer[1])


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


def test_step_that_raises_leaks_no_block_and_harms_no_other(device, models, monkeypatch):
    model = models[1]
    kept = prompted(model, 20)
    with monkeypatch.context() as patch:
        patch.setitem(model.layers[1], "mlp", lambda x: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(tokens(1, 50), cache=copy.deepcopy(kept))
    logits = go_on(model, kept, 0)
    assert_close(logits, go_on(models[0], prompted(models[0], 20), 0))
    assert blocks_in_use(kept[0]) == 2


def test_step_that_cannot_be_evaluated_fails_only_its_own_cache(device, models):
    model = models[1]
    kept, doomed = prompted(model, 20), prompted(model, 5)
    with ThreadPoolExecutor(1) as elsewhere:  # Only its own thread can evaluate on a stream.
        stream = elsewhere.submit(mx.new_stream, mx.default_device()).result()
        logits = model(mx.add(tokens(1, 40), 0, stream=stream), cache=doomed)
        with pytest.raises(RuntimeError, match=r"(?i)stream"):
            mx.eval(logits)
    assert_close(go_on(model, kept, 0), go_on(models[0], prompted(models[0], 20), 0))
    with pytest.raises(RuntimeError, match="lacks the keys of a step that failed with"):
        go_on(model, doomed, 0)
    del doomed, logits
    assert blocks_in_use(kept[0]) == 2


def test_threads_take_turns_with_a_model(device, models):
    def ask(model, seed):
        with mx.stream(mx.gpu if device == "gpu" else mx.cpu):
            mx.eval(logits := go_on(model, prompted(model, 20, seed), seed))
            return logits

    kept = prompted(models[1], 3)
    for seed in range(3):
        with ThreadPoolExecutor(1) as thread:
            assert_close(thread.submit(ask, models[1], seed).result(), ask(models[0], seed))
    pending = go_on(models[1], kept, 0, 1)
    with ThreadPoolExecutor(1) as thread, pytest.raises(RuntimeError, match="One thread at a time"):
        thread.submit(ask, models[1], 0).result()
    assert_close(pending, go_on(models[0], prompted(models[0], 3), 0, 1))


def test_threads_that_generate_at_once_take_turns_or_are_refused(device, models):
    def ask(model, seed):
        with mx.stream(mx.gpu if device == "gpu" else mx.cpu):
            stream = mx.default_stream(mx.default_device())
            steps = generate_step(tokens(1, 20 + seed % 5)[0], model, max_tokens=6, stream=stream)
            try:
                return [token for token, _ in steps]
            except RuntimeError as error:
                return "One thread at a time" in str(error) and "refused"

    expected = [ask(models[0], seed) for seed in range(5)]
    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(ask, [models[1]] * 60, range(60)))
    assert all(got in (expected[seed % 5], "refused") for seed, got in enumerate(answers))
    assert answers.count("refused") < 30


@pytest.mark.parametrize("length", [5, 400], ids=["short", "growing the pools"])
@pytest.mark.parametrize("ends", [False, True], ids=["idle", "ended"])
def test_step_that_a_thread_abandons_fails_only_its_own_cache(device, models, length, ends):
    def abandon():
        with mx.stream(mx.gpu if device == "gpu" else mx.cpu):
            cache = make_prompt_cache(model)
            model(tokens(1, length), cache=cache)
            return copy.deepcopy(cache)

    model = models[1]
    kept = prompted(model, 20)
    with ThreadPoolExecutor(1) as thread:
        doomed = thread.submit(abandon).result()
        if ends:
            thread.shutdown()
        assert_close(go_on(model, kept, 0, 40), go_on(models[0], prompted(models[0], 20), 0, 40))
    with pytest.raises(RuntimeError, match="lacks the keys of a step that failed"):
        go_on(model, doomed, 0)


def test_blocks_dropped_by_other_threads_and_the_collector_are_counted_right():
    ledger, held, dropped = sequences.Ledger(None), [], []
    empty, done = ledger.batch([sequences.Sequence()]), threading.Event()

    def drop():
        while not done.wait(1e-5):
            dropped.clear()

    thresholds, thread = gc.get_threshold(), threading.Thread(target=drop)
    gc.set_threshold(1)
    gc.enable()
    thread.start()
    try:
        for turn in range(900):
            batch = ledger.advance(empty, 1, 3 * blocks.BLOCK_SIZE).batch
            cycle = []
            cycle.append(cycle)
            (held, dropped, cycle)[turn % 3].append(batch)
    finally:
        gc.set_threshold(*thresholds)
        done.set()
        thread.join()
    del batch, cycle, dropped[:]
    gc.collect()
    numbers = {block.number for batch in held for block in batch.sequences[0].row.blocks}
    assert ledger.allocator.used == len(numbers) == 900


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


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.02), (4, 0.3)])
def test_quantized_pools_batch_share_and_have_windows_all_at_once(backend, bits, tolerance):
    models = pair("llama", PAGED | {"kv_bits": bits, "kv_group_size": 32}, **WINDOWED)

    def play(model):
        prefix = prompted(model, 41)
        batch = merged([prefix, copy.deepcopy(prefix), prompted(model, 3)])
        return go_on(model, batch, 0, rows=3)

    expected, got = map(play, models)
    assert 0 < distance(got, expected) < tolerance * mx.abs(expected).max().item()
    full, small_ = (prompted(model, 32)[1].nbytes for model in (pair("llama", PAGED)[1], models[1]))
    assert small_ == full * (bits + 2) / 32


@pytest.mark.usefixtures("quantized_matmul")
def test_quantized_pools_give_the_logits_of_the_stock_quantized_cache(device):
    stock, model = pair("qwen3", PAGED | {"kv_bits": 8, "kv_group_size": 32})
    cache = prompted(model, 37)
    dense = [layer.to_dense() for layer in cache]
    assert type(dense[0]) is caches.QuantizedKVCache
    assert_close(go_on(model, cache, 0), go_on(stock, dense, 0), 2e-3)


@pytest.mark.parametrize("length", [0, 7, 50])
def test_dense_cache_saves_loads_and_goes_on_in_stock_mlx_lm(device, windowed, tmp_path, length):
    stock, model = windowed
    cache = prompted(model, length) if length else make_prompt_cache(model)
    path = str(tmp_path / "cache.safetensors")
    with pytest.raises((TypeError, ValueError), match="to_dense"):
        caches.save_prompt_cache(path, cache)
    assert not list(tmp_path.iterdir())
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


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"paged": "yes"}, TypeError, "paged must be a bool, but got str"),
        ({"kv_bits": 8}, ValueError, "kv_bits needs paged=True"),
        (PAGED | {"kv_bits": 6}, ValueError, "kv_bits must be None, 4 or 8, but got 6"),
        (PAGED | {"kv_bits": 8.0}, ValueError, "kv_bits must be None, 4 or 8, but got 8.0"),
        (PAGED | {"kv_group_size": 32}, ValueError, "kv_group_size needs kv_bits"),
        (PAGED | {"kv_bits": 8, "kv_group_size": 16}, ValueError, "32, 64 or 128, but got 16"),
        (PAGED | {"kv_bits": 8}, ValueError, r"kv_group_size must divide the head size \(32\)"),
    ],
)
def test_wrong_option_is_refused_by_name_and_changes_nothing(models, options, kind, message):
    classes = [type(module) for module in models[1].modules()]
    with pytest.raises(kind, match=rf"^\[accelerate\] .*{message}"):
        accelerate(models[1], **options)
    assert [type(module) for module in models[1].modules()] == classes
    assert decode(models[1])[1]["PagedAttention"] == LAYERS


def test_what_a_paged_cache_cannot_do_is_refused_by_name(models):
    model = models[1]
    cache = prompted(model, 3)
    with pytest.raises(ValueError, match="max_kv_size must be None with paged=True, but got 8"):
        next(generate_step(tokens(1, 3)[0], model, max_kv_size=8))
    with pytest.raises(ValueError, match=r"cannot be updated inside mx\.compile"):
        mx.compile(lambda x: model(x, cache=cache))(tokens(1, 1))
    with pytest.raises(ValueError, match="has 1 sequences, but got keys for 2"):
        model(tokens(2, 1), cache=cache)
    with pytest.raises(ValueError, match="left_padding"):
        merged([cache, cache])[0].prepare(left_padding=[1, 0])
    with pytest.raises(ValueError, match="cannot be assigned"):
        cache[0].keys = mx.zeros_like(cache[0].keys)
    assert_close(go_on(model, cache, 0), go_on(models[0], prompted(models[0], 3), 0))


@pytest.mark.parametrize(
    "use",
    [
        lambda cache: cache.update_and_fetch(*mx.ones((2, 1, 2, 1, 32))),
        lambda cache: cache.trim(1),
        lambda cache: cache.to_dense(),
        lambda cache: cache.merge([cache]),
        copy.deepcopy,
    ],
)
def test_keys_that_were_changed_in_place_are_refused_at_the_next_use(models, use):
    cache = prompted(models[1], 9)[0]
    mx.eval(cache.keys, cache.values)
    copy.deepcopy(cache)
    cache.values[..., :5, :] = 0
    with pytest.raises(ValueError, match="cannot be assigned, but they were changed in place"):
        use(cache)


def test_narrower_keys_are_widened_and_wider_ones_refused(device, models):
    def play(model):
        model.set_dtype(mx.bfloat16)
        cache, prompt = make_prompt_cache(model), tokens(1, 9)
        embeddings = model.model.embed_tokens(prompt).astype(mx.float32)
        mx.eval(model(prompt, cache=cache, input_embeddings=embeddings))
        return go_on(model, cache, 0)

    agree(models, play, 0.02)
    model = models[1]
    kept = prompted(model, 3)
    model.set_dtype(mx.float32)
    with pytest.raises(ValueError, match=r"pools hold \S*bfloat16.* drop all its caches"):
        prompted(model, 3)
    restore(model)
    accelerate(model, paged=True)
    assert [cache[0].keys.dtype for cache in (kept, prompted(model, 3))] == [
        mx.bfloat16,
        mx.float32,
    ]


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
