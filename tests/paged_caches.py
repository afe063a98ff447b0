"""What the tests of the paged cache share."""

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from small_models import assert_close, pair, tokens

PAGED = {"paged": True}
WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}

# An architecture and its changes, for each kind of layer that a prefix has to restore.
KINDS = {
    "dense": ("qwen3", {}),
    "windowed": ("gemma3_text", {"sliding_window": 20, "sliding_window_pattern": 2}),
    "hybrid": (
        "qwen3_next",
        {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        | {"layer_types": ["linear_attention", "full_attention"]},
    ),
    "shared keys": (
        "gemma4_text",
        WINDOWED
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 64}
        | {"layer_types": WINDOWED["layer_types"] * 2, "enable_moe_block": False},
    ),
}

# The bytes of a token's keys and values in the dense model.
TOKEN = 2 * 2 * 2 * 32 * 4


def pair_of(kind, **options):
    name, changes = KINDS[kind]
    return pair(name, PAGED | options, **changes)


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
