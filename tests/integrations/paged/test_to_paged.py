"""Saved caches that are paged again."""

import pickle

import mlx.core as mx
import pytest
from mlx_lm.models.cache import RotatingKVCache, load_prompt_cache, save_prompt_cache

from mlx_fused import cache_stats, to_paged
from paged_caches import KINDS, TOKEN, go_on, merged, pair_of, prompted
from small_models import assert_close, small, tokens


@pytest.mark.parametrize("steps", [0, 27])
@pytest.mark.parametrize("length", [5, 53])
@pytest.mark.parametrize("kind", KINDS)
def test_saved_cache_joins_a_batch(device, tmp_path, kind, length, steps):
    """Steps of one token leave a stock window's keys out of order."""
    stock, model = pair_of(kind)
    dense, history = prompted(stock, length), [tokens(1, length)]
    for step in range(steps):
        history.append(tokens(1, 1, step))
        stock(history[-1], cache=dense)
    save_prompt_cache(path := str(tmp_path / "cache.safetensors"), dense)
    batch = merged([to_paged(model, load_prompt_cache(path)), prompted(model, 9)])
    new = tokens(2, 3, 5)
    for row, logits in enumerate(model(new, cache=batch)):
        whole = mx.concatenate([*(history, [tokens(1, 9)])[row], new[row : row + 1]], axis=1)
        assert_close(logits, stock(whole)[0, -3:], 1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_pickled_cache_is_paged_again(kind):
    model = pair_of(kind)[1]
    cache = prompted(model, 130)
    again = to_paged(model, pickle.loads(pickle.dumps(cache)))
    assert list(map(type, again)) == list(map(type, cache))
    assert_close(go_on(model, again, 0), go_on(model, cache, 0))


@pytest.mark.parametrize("bits", [None, 8])
def test_quantized_cache_takes_the_format_of_the_pools(bits):
    stock, model = pair_of("dense", **{"kv_bits": bits, "kv_group_size": 32} if bits else {})
    dense = prompted(stock, 40)
    paged = to_paged(model, [layer.to_quantized(32, 8) for layer in dense])
    assert_close(go_on(model, paged, 0), go_on(stock, dense, 0), 0.02)


def test_window_that_was_dense_cannot_be_trimmed_to_keys_that_it_never_had():
    stock, model = pair_of("windowed")
    window = to_paged(model, prompted(stock, 53))[0]
    with pytest.raises(ValueError, match="whole window"):
        window.trim(1)


def test_caches_that_do_not_fit_are_refused_by_name():
    stock, model = pair_of("dense", kv_memory=200 * TOKEN)
    bounded = [RotatingKVCache(8, keep=4) for _ in range(2)]
    go_on(stock, bounded, 0, steps=12)
    for caches, kind, message in [
        (prompted(stock, 9)[:1], ValueError, "has 2 caches, but got 1"),
        (prompted(small(num_key_value_heads=4), 9), ValueError, r"\(4, 32, 32\) as its heads"),
        (bounded, ValueError, "has dropped keys"),
        (merged([prompted(stock, 9)]), ValueError, "but got a BatchKVCache"),
        ("cache.safetensors", TypeError, "must be a list, but got str"),
        (prompted(stock, 300), MemoryError, "kv_memory is"),
    ]:
        with pytest.raises(kind, match=message):
            to_paged(model, caches)
    assert cache_stats(model)["used_bytes"] == 0
    with pytest.raises(ValueError, match="paged=True"):
        to_paged(stock, [])
