"""Plain accelerate runs our attention on mlx-lm's own caches, where the mask is the cache's."""

import functools

import mlx.core as mx
import pytest
from mlx_lm.models import base, qwen3
from mlx_lm.models import cache as caches

from architectures import decode, serve, serve_without_a_cache
from helpers import distance, primitives
from mlx_fused import accelerate
from paged_caches import dequantized
from small_models import LAYERS, assert_close, pair, small, tokens
from versions import skip_old_mlx

PADDED = functools.partial(caches.BatchKVCache, [4, 0, 1])
HALF_VALUES = {"head_dim": 64, "v_head_dim": 32, "swa_head_dim": 64, "swa_v_head_dim": 32}
HALF_VALUES |= {"add_swa_attention_sink_bias": False, "partial_rotary_factor": 0.5}


def run(model, make_cache, rows=3, lengths=(6, 1, 3, 1)):
    """The logits of each call's last token, and how often the last call takes our attention."""
    cache, logits = [make_cache() for _ in model.layers], []
    for step, length in enumerate(lengths):
        mx.eval(logits)
        logits.append(model(tokens(rows, length, step), cache=cache)[:, -1])
    return mx.stack(logits), primitives(logits[-1]).count("PagedAttention")


def launches_if_right(models, *arguments):
    (expected, none), (got, launches) = (run(model, *arguments) for model in models)
    assert_close(got, expected)
    assert none == 0
    return launches


@pytest.mark.parametrize("last", [1, 4], ids=["decoding", "verification"])
def test_padded_batch_takes_our_attention(backend, last):
    assert launches_if_right(pair(), PADDED, 3, (6, 1, last)) == LAYERS


def launches_if_right_when_quantized(bits):
    """Each call is held to stock attention on the dequantized cache."""
    stock, model = pair()
    cache = [caches.QuantizedKVCache(32, bits) for _ in model.layers]
    dense = [caches.KVCache() for _ in model.layers]
    for step, length in enumerate((6, 1, 3, 1)):
        got = model(tokens(1, length, step), cache=cache)
        launches = primitives(got).count("PagedAttention")
        assert_close(got, stock(tokens(1, length, step), cache=dequantized(dense, cache)))
        for one in dense:
            del one.update_and_fetch
    return launches


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_cache_takes_our_attention(backend, bits):
    assert launches_if_right_when_quantized(bits) == LAYERS


@pytest.mark.parametrize("lengths", [(300,), (200, 200)], ids=["first chunk", "later chunk"])
@pytest.mark.parametrize("bits", [4, 8])
def test_long_prompt_on_a_quantized_cache_goes_to_stock_attention(backend, bits, lengths):
    class Dequantized(caches.KVCache):
        def update_and_fetch(self, *sides):
            rounded = (mx.dequantize(*mx.quantize(x, 32, bits), 32, bits) for x in sides)
            return super().update_and_fetch(*rounded)

    stock, model = pair(num_hidden_layers=1)
    got, launches = run(model, functools.partial(caches.QuantizedKVCache, 32, bits), 1, lengths)
    assert_close(got, run(stock, Dequantized, 1, lengths)[0], 2e-3)
    assert launches == (backend == "cpu")


def test_quantized_values_of_half_the_size_of_the_keys_take_our_attention(backend):
    """Their shapes would also fit 4 bits and the size of the keys."""
    stock, model = pair("mimo_v2_flash", None, **HALF_VALUES)
    got, launches = run(model, functools.partial(caches.QuantizedKVCache, 32, 8), 1)
    assert_close(got, run(stock, caches.KVCache, 1)[0], 0.02)
    assert launches == LAYERS


@pytest.mark.parametrize("bits", [2, 6])
@pytest.mark.usefixtures("quantized_matmul")
def test_cache_of_a_width_that_we_lack_keeps_stock_attention(device, bits):
    assert launches_if_right_when_quantized(bits) == 0


def test_gpu_keeps_stock_attention_where_that_is_as_fast(backend):
    expected = LAYERS * (backend == "cpu")
    assert launches_if_right(pair(), caches.KVCache, 1) == expected
    assert launches_if_right(pair(), PADDED, 3, (6, 40)) == expected


@pytest.mark.parametrize("last", [1, 3])
def test_wrapped_windows_are_right(device, last):
    windowed = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    models = pair("llama", **windowed)
    expected, got = (serve(model, prefill_step_size=last) for model in models)
    assert_close(got, expected)
    make_cache = functools.partial(caches.RotatingKVCache, 6, keep=2)
    launches_if_right(pair(), make_cache, 1, (5, 1, 1, 1, last))


@skip_old_mlx("has no window_size in its attention")
@pytest.mark.parametrize("window", [-1, 1, 5])
@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
def test_window_size_of_stock_attention_is_obeyed_without_a_gather(
    device, monkeypatch, window, paged
):
    def attention(q, k, v, cache, scale, mask):
        options = {"window_size": window, "force_fused": False, "stream": None}
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, **options)

    monkeypatch.setattr(qwen3, "scaled_dot_product_attention", attention)
    stock, model = pair("qwen3", {"paged": paged})
    assert_close(serve(model), serve_without_a_cache(stock))
    graph = decode(model)[1]
    assert (graph["GatherRows"], graph["PagedAttention"]) == (
        0,
        LAYERS * (paged or device == "cpu"),
    )


def hide_third_key(mask):
    return mask & (mx.arange(mask.shape[-1]) != 2)


def hide_in_place(mask):
    mask[..., 2] = False
    return mask


MASKS = {
    "hides one more key": hide_third_key,
    "is changed in place": hide_in_place,
    "is additive": lambda mask: mx.where(mask, 0.1 * mx.arange(mask.shape[-1]), -1e9),
    "is another row's": lambda mask: mask[::-1],
    "is dropped": lambda mask: None,
}


@pytest.mark.parametrize("change", MASKS.values(), ids=MASKS.keys())
@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
def test_mask_that_the_model_changes_is_obeyed(device, monkeypatch, change, paged):
    def play(model):
        requests = [caches.make_prompt_cache(model) for _ in range(3)]
        for length, cache in enumerate(requests, 4):
            mx.eval(model(tokens(1, length), cache=cache))
        batch = [layer[0].merge(list(layer)) for layer in zip(*requests, strict=True)]
        with monkeypatch.context() as patch:
            make = qwen3.create_attention_mask
            patch.setattr(qwen3, "create_attention_mask", lambda *a: change(make(*a)))
            changed = model(tokens(3, 2), cache=batch)
        assert "PagedAttention" not in primitives(changed)
        for cache in batch:
            cache.trim(2)
        return changed, model(tokens(3, 2), cache=batch)

    (expected, plain), (got, _) = map(play, pair("qwen3", {"paged": paged}))
    assert distance(expected, plain) > 1e-3
    assert_close(got, expected)


@pytest.mark.parametrize("early", [True, False], ids=["before accelerate", "after it"])
@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (mx.fast, "scaled_dot_product_attention", mx.negative),
        (qwen3, "scaled_dot_product_attention", mx.negative),
        (caches, "create_causal_mask", hide_third_key),
        (caches.BatchKVCache, "make_mask", hide_third_key),
    ],
)
def test_patch_of_attention_or_of_its_mask_takes_effect(monkeypatch, owner, name, change, early):
    model, unpatched, original = small(), run(small(), PADDED)[0], getattr(owner, name)
    if not early:
        accelerate(model)
    monkeypatch.setattr(
        owner, name, functools.wraps(original)(lambda *a, **k: change(original(*a, **k)))
    )
    if early:
        accelerate(model)
    assert distance(run(small(), PADDED)[0], unpatched) > 1e-3
    launches_if_right((small(), model), PADDED)
    monkeypatch.undo()
    assert launches_if_right((small(), model), PADDED) == LAYERS


def test_stock_attention_is_back_in_place_after_a_step_that_raises(monkeypatch):
    def functions():
        return mx.fast.scaled_dot_product_attention, base.quantized_scaled_dot_product_attention

    before, model = functions(), pair()[1]
    monkeypatch.setitem(model.layers[0].self_attn, "o_proj", lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(model, PADDED)
    assert functions() == before
