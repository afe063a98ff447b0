"""Steps that fail, caches that are dropped, and threads: none may harm another sequence."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import cache as caches
from mlx_lm.models.cache import make_prompt_cache

from mlx_fused._integrations.mlx_lm.paged import blocks, sequences
from paged_caches import agree, blocks_in_use, go_on, prompted
from small_models import assert_close, tokens
from versions import skip_old_mlx_lm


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


@pytest.mark.parametrize("queue", [mx.async_eval, lambda _: None], ids=["queued", "not evaluated"])
def test_step_of_a_dropped_cache_is_right_though_others_want_its_blocks(device, models, queue):
    def play(model):
        kept, logits = prompted(model, 1), []
        for seed in range(12):
            logits.append(go_on(model, prompted(model, 30, seed), seed, 1))
            queue(logits[-1])
        return mx.stack([*logits, go_on(model, kept, 0, 1)])

    agree(models, play)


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


@skip_old_mlx_lm("generates only on the stream of the thread that imported it")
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
