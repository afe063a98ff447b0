"""What the tests of the paged cache share."""

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from small_models import assert_close, tokens

PAGED = {"paged": True}
WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}


def prompted(model, length, seed=0):
    cache = make_prompt_cache(model)
    mx.eval(model(tokens(1, length, seed), cache=cache))
    return cache


def go_on(model, cache, seed, steps=3, rows=1):
    logits = [model(tokens(rows, 1, seed + step), cache=cache) for step in range(steps)]
    return mx.concatenate(logits, axis=1)


def merged(requests):
    return [layer[0].merge(list(layer)) for layer in zip(*requests, strict=True)]


def dequantized(before, after):
    """The dense caches `before` a step, which take its rows from the quantized ones `after` it.

    So a stock model attends to just what the quantized caches hold, and has their logits exactly.
    """

    def stored(cache):
        if not hasattr(cache, "bits"):
            return cache.keys_and_values()
        sides = (
            mx.dequantize(*x, cache.group_size, cache.bits) for x in (cache.keys, cache.values)
        )
        return [x[:, :, : cache.offset] for x in sides]

    for dense, quantized in zip(before, after, strict=True):
        update, sides = dense.update_and_fetch, stored(quantized)
        dense.update_and_fetch = lambda k, _, update=update, sides=sides: update(
            *(x[:, :, -k.shape[2] :] for x in sides)
        )
    return before


def blocks_in_use(cache):
    """In the pools that this layer's cache uses."""
    mx.synchronize()
    return cache._store.blocks_in_use()


def agree(models, play, tolerance=1e-4):
    expected, got = map(play, models)
    assert_close(got, expected, tolerance)
