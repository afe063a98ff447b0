"""A step with paged caches is right in any batch and dtype, and commits or is undone whole."""

import copy
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import cache as caches

from architectures import build, if_reliable, serve, serve_without_a_cache
from mlx_fused import accelerate
from mlx_fused._integrations.mlx_lm.paged import order, sequences
from paged_caches import agree, go_on, merged, prompted
from small_models import assert_close, small, tokens
from versions import skip_old_mlx_lm


def paged(model):
    accelerate(model, paged=True)
    return model


REQUESTS = {
    "padded": ((0, 21, 3), (0, 6, 3), (0, 1, 3)),
    "a new prompt beside the rest of an old one": ((0, 17, 2), (1, 9, 2)),
}


@pytest.mark.parametrize("requests", REQUESTS.values(), ids=REQUESTS.keys())
@pytest.mark.parametrize(
    "name", ["nemotron_h", "recurrent_gemma", if_reliable("falcon_h1"), "mamba"]
)
def test_batch_leaves_each_recurrent_state_as_it_would_be_alone(device, name, requests):
    expected = serve_without_a_cache(build(name), requests)
    assert_close(serve(paged(build(name)), requests), expected, 1e-5)


@pytest.mark.parametrize("rows", [2, 3], ids=["as many as its KV heads", "more"])
def test_gemma2_keeps_the_masks_of_a_batch_apart(device, rows):
    requests = [(0, 5 + 9 * row, 4) for row in range(rows)]
    report = accelerate(model := small("gemma2"), paged=True)
    assert "a batch of several lengths raised ValueError" in report.no_batches
    assert_close(serve(model, requests), serve_without_a_cache(small("gemma2"), requests))


def test_model_that_does_not_ask_its_cache_for_a_mask_is_right_in_a_batch(device, monkeypatch):
    # As MiniCPM3 and Phixtral are in mlx-lm 0.31.
    monkeypatch.setattr("mlx_lm.models.qwen3.create_attention_mask", lambda *_: "causal")
    report = accelerate(model := small("qwen3"), paged=True)
    assert "does not ask its cache for the mask" in report.no_batches
    assert_close(serve(model), serve_without_a_cache(small("qwen3")))


def test_batch_that_has_to_be_parted_is_refused_below_the_model():
    model = paged(small("gemma2"))
    batch = merged([prompted(model, 5), prompted(model, 9)])
    with pytest.raises(
        ValueError, match=r"\[accelerate\].* a batch must be given to the whole model"
    ):
        model.layers[0](mx.ones((2, 1, 128)), batch[0].make_mask(1), batch[0])


def with_embeddings(model, length):
    cache, prompt = caches.make_prompt_cache(model), tokens(1, length)
    embeddings = model.model.embed_tokens(prompt).astype(mx.float32)
    mx.eval(model(prompt, cache=cache, input_embeddings=embeddings))
    return cache


@pytest.mark.parametrize("first", ["text", "embeddings"])
def test_each_request_has_the_dtype_that_it_has_in_stock(device, models, first):
    def play(model):
        model.set_dtype(mx.bfloat16)
        makers = (prompted, with_embeddings)[:: 1 if first == "text" else -1]
        requests = [make(model, 9) for make in (*makers, prompted)]
        logits = [go_on(model, cache, 0) for cache in requests]
        dtypes.append([x.dtype for x in logits])
        return mx.stack(logits)

    dtypes = []
    agree(models, play, 0.02)
    assert dtypes[0] == dtypes[1]


@pytest.mark.parametrize("order", [1, -1])
def test_float32_request_joins_a_batch_without_widening_it(device, windowed, order):
    def play(model):
        model.set_dtype(mx.bfloat16)
        requests = [with_embeddings(model, 40), prompted(model, 5), with_embeddings(model, 7)][
            ::order
        ]
        alone = [go_on(model, copy.deepcopy(cache), 0, 1) for cache in requests]
        mx.eval(alone)
        return merged(requests), mx.concatenate(alone)

    batch, _ = play(windowed[1])
    got = windowed[1](mx.zeros((3, 1), mx.int32), cache=batch)
    assert got.dtype == mx.bfloat16
    assert_close(got, play(windowed[0])[1], 0.03)
    assert {layer._store.dtype for layer in batch} == {mx.bfloat16}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("length", [1, 40])
def test_step_that_raises_can_be_taken_again(device, monkeypatch, name, length):
    def play(model):
        cache = prompted(model, 20)
        if model is not stock:
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
                patch.setitem(model.layers[-1], "mlp", lambda x: 1 / 0)
                model(tokens(1, length, 1), cache=cache)
        return model(tokens(1, length, 2), cache=cache)

    agree((stock := build(name), paged(build(name))), play)


def test_ctrl_c_anywhere_in_a_step_harms_no_sequence(models):
    stock, model = models
    expected = go_on(stock, prompted(stock, 20), 0, 1)
    for at in range(100_000):
        kept, calls = prompted(model, 20), iter(range(at))
        twin = copy.deepcopy(kept)

        def interrupt(frame, event, _, calls=calls):
            is_ours = event == "c_return" and "mlx_fused" in frame.f_code.co_filename
            if is_ours and next(calls, None) is None:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            model(tokens(1, 300), cache=twin)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert_close(go_on(model, kept, 0, 1), expected)
        # It may come just after the step has been committed.
        assert {layer.offset for layer in twin} in ({20}, {320})
        if twin[0].offset == 20:
            assert_close(go_on(model, twin, 0, 1), expected)
    assert at > 50


needs_a_stream = skip_old_mlx_lm("cannot be told which stream to generate on")


def answer(model, length):
    with mx.stream(mx.cpu):
        stream = mx.default_stream(mx.cpu)
        steps = generate_step(tokens(1, length)[0], model, max_tokens=2, stream=stream)
        return [token for token, _ in steps]


@needs_a_stream
def test_thread_waits_for_a_step_that_another_is_evaluating_however_long_it_takes(monkeypatch):
    wide = {"intermediate_size": 8192, "num_hidden_layers": 3}
    stock, model = small(**wide), paged(small(**wide))
    answer(model, 3)  # Compiles.
    kept = model.make_cache()
    monkeypatch.setattr(order, "_TO_BEGIN", 0.2)
    with ThreadPoolExecutor(2) as threads:
        long = threads.submit(answer, model, 600)
        while not long.done() and not kept[0]._store.pools.layers:
            time.sleep(0.001)
        assert threads.submit(answer, model, 5).result() == answer(stock, 5)
        assert len(long.result()) == 2


@needs_a_stream
def test_look_at_the_keys_keeps_no_other_thread_out(monkeypatch):
    monkeypatch.setattr(order, "_TO_BEGIN", 0.0)
    with mx.stream(mx.cpu):
        model = paged(small())
        keys, expected = prompted(model, 20)[0].keys, prompted(small(), 20)[0].keys[:, :, :20]
        with ThreadPoolExecutor(1) as other:
            assert other.submit(answer, model, 40).result() == answer(small(), 40)
        assert_close(keys, expected)


def python_calls(function):
    """How much Python runs, which unlike a time is the same on any machine."""
    lines = []

    def trace(frame, event, _):
        if "mlx_fused" in frame.f_code.co_filename:
            lines.append(event)
            return trace
        return None

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return len(lines)


def test_step_does_no_work_for_idle_caches(models):
    def work():
        mx.eval(go_on(model, cache := prompted(model, 3), 0))
        mx.synchronize()
        return python_calls(lambda: go_on(model, cache, 0, 1))

    model = models[1]
    alone, idle = work(), [prompted(model, 2) for _ in range(200)]
    assert work() < 1.1 * alone
    assert all(cache[0].offset == 2 for cache in idle)


def test_drafting_does_no_work_for_each_block_of_the_context(models):
    def round_of_drafts(cache):
        mx.eval(models[1](tokens(1, 4), cache=cache))
        caches.trim_prompt_cache(cache, 2)
        mx.synchronize()

    def work(blocks):
        cache = models[1].make_cache()
        for layer in cache:
            layer.update_and_fetch(*mx.ones((2, 1, 2, blocks * sequences.BLOCK_SIZE, 32)))
        round_of_drafts(cache)
        return python_calls(lambda: round_of_drafts(cache))

    assert work(1000) < 1.1 * work(2)
