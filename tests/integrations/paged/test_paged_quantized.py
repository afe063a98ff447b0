"""Quantized pools that are saved, and plain ones that mlx-lm asks to quantize."""

import pickle

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step, speculative_generate_step
from mlx_lm.models import cache as caches

from architectures import build
from helpers import distance
from mlx_fused import accelerate
from paged_caches import PAGED, WINDOWED, blocks_in_use, dequantized, go_on, merged, prompted
from small_models import assert_close, pair, small, tokens

# Stock mlx-lm cannot run a quantized cache for any but the first.
MODELS = {
    "plain": lambda: small("qwen3"),
    "windows": lambda: small("llama", **WINDOWED),
    "MLA": lambda: build("deepseek_v3", kv_lora_rank=64, qk_rope_head_dim=32),
    "sinks": lambda: build("gpt_oss", head_dim=32),
    "shared keys": lambda: build("gemma4", head_dim=32, global_head_dim=64),
}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", MODELS)
def test_dense_copy_of_quantized_pools_is_saved_and_runs_in_stock(device, name, bits, tmp_path):
    model, path = MODELS[name](), str(tmp_path / "cache.safetensors")
    accelerate(model, paged=True, kv_bits=bits, kv_group_size=32)
    cache = prompted(model, 37)
    caches.save_prompt_cache(path, pickle.loads(pickle.dumps(cache)))
    loaded = caches.load_prompt_cache(path)
    assert all(type(one) in (caches.KVCache, caches.RotatingKVCache) for one in loaded)
    for dense, paged in zip(loaded, cache, strict=True):
        keys = dense.keys.shape[2]
        assert distance(dense.keys, paged.keys[:, :, -keys:]) < 1e-5
        assert distance(dense.values, paged.values[:, :, -keys:]) < 1e-5
    assert mx.isfinite(go_on(MODELS[name](), loaded, 0)).all()


def error_without_a_cache(stock, prompt, steps):
    reply = [step[0] for step in steps]
    logits = stock(mx.array([prompt.tolist() + reply]))[0, len(prompt) - 1 : -1]
    right = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return distance(mx.stack([step[1] for step in steps]), right) / mx.abs(logits).max().item()


@pytest.mark.parametrize("start", [0, 44])
@pytest.mark.parametrize("name", MODELS)
def test_kv_bits_of_mlx_lm_moves_every_paged_layer_to_quantized_pools(device, name, start):
    accelerate(model := MODELS[name](), paged=True)
    prompt, cache = tokens(1, 41)[0], model.make_cache()
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": start}
    steps = list(generate_step(prompt, model, max_tokens=9, prompt_cache=cache, **options))
    assert {one._store.format for one in cache} == {(8, 32)}
    if name != "shared keys":  # Gemma 4 does not scale its scores, which magnifies a key's error.
        assert 0 < error_without_a_cache(MODELS[name](), prompt, steps) < 0.02
    before = [one.to_dense() for one in cache]
    got = go_on(model, cache, 0, 1)
    assert_close(got, go_on(MODELS[name](), dequantized(before, cache), 0, 1), 5e-4)


def test_drafts_are_taken_back_from_windows_that_were_quantized_on_the_way(device):
    stock, model = pair("llama", PAGED, **WINDOWED)
    accelerate(draft := small("llama", num_hidden_layers=1), paged=True)
    prompt, options = tokens(1, 41)[0], {"kv_bits": 8, "kv_group_size": 32, "max_tokens": 20}
    steps = list(speculative_generate_step(prompt, model, draft, quantized_kv_start=45, **options))
    assert error_without_a_cache(stock, prompt, steps) < 0.02


@pytest.mark.parametrize("length", [0, 7, 70])
@pytest.mark.parametrize(("bits", "stored"), [(2, 4), (4, 4), (6, 8), (8, 8)])
def test_quantized_copy_has_the_keys_of_its_format(windowed, length, bits, stored):
    model = windowed[1]
    cache = prompted(model, length) if length else model.make_cache()
    if length:
        mx.eval(go_on(model, cache, 0))
    copies = [one.to_quantized(32, bits) for one in cache]
    for old, new in zip(cache, copies, strict=True):
        assert (new.offset, new.to_quantized(32, bits)) == (old.offset, new)
        if length:
            expected = old.to_dense().keys
            if stored == 8:
                expected = mx.dequantize(*mx.quantize(expected, 32, stored), 32, stored)
            recent = slice(-64 if stored == 4 else 0, None)  # With 4 bits, these are exact.
            assert distance(new.to_dense().keys[:, :, recent], expected[:, :, recent]) < 1e-5
    before = [one.to_dense() for one in copies]
    got = go_on(model, copies, 5, 1)
    assert_close(got, go_on(windowed[0], dequantized(before, copies), 5, 1))


def test_batch_is_quantized_whole(windowed):
    model = windowed[1]
    batch = merged([prompted(model, 50), model.make_cache(), prompted(model, 7)])
    copies = [one.to_quantized(32, 8) for one in batch]
    assert copies[0].offset.tolist() == [50, 0, 7]
    assert_close(go_on(model, copies, 0, rows=3), go_on(model, batch, 0, rows=3), 0.02)


def test_layers_share_their_blocks_after_quantizing_and_the_old_ones_are_freed(models):
    cache, kept = prompted(models[1], 40), prompted(models[1], 3)
    cache = [one.to_quantized(32, 8) for one in cache]
    mx.eval(go_on(models[1], cache, 0))
    assert [blocks_in_use(one[0]) for one in (cache, kept)] == [3, 1]


@pytest.mark.parametrize(
    ("group_size", "bits", "message"),
    [
        (64, 8, r"kv_group_size must divide the head size \(32\), but got 64"),
        (32, 7, "kv_bits must be 2, 3, 4, 5, 6 or 8.* but got 7"),
        (16, 8, "kv_group_size 32, 64 or 128, but got 8 and 16"),
    ],
)
def test_format_that_pools_cannot_have_is_refused_and_loses_nothing(
    models, group_size, bits, message
):
    cache = prompted(models[1], 5)
    with pytest.raises(ValueError, match=message):
        cache[0].to_quantized(group_size, bits)
    assert_close(go_on(models[1], cache, 0), go_on(models[0], prompted(models[0], 5), 0))
