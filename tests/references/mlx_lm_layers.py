"""Finds out how each layer of an mlx-lm model rotates, by watching a call of the model.

Looking at a layer's modules would not do: some build a RoPE that they never call, and some call
mx.fast.rope without a module. The weights and the logits stay lazy.
"""

import importlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache as caches

KINDS = {
    caches.KVCache: "full_attention",
    caches.RotatingKVCache: "sliding_attention",
    caches.ChunkedKVCache: "chunked_attention",
    caches.ArraysCache: "linear_attention",
}


@dataclass
class Layer:
    block: nn.Module
    kind: str | None  # Told from its cache, where that is possible.
    # Pairs of a function `rotate(x, offset=...)` and the size of the heads that it was given.
    rotations: list = field(default_factory=list)


def lazy_model(architecture, config):
    module = importlib.import_module(f"mlx_lm.models.{architecture}")
    # BitNet's projections are a Metal kernel.
    with mock.patch("mlx_lm.models.bitnet.BitLinear", nn.Linear):
        return module.Model(module.ModelArgs.from_dict(config)).eval()


def kind_of(cache):
    own = cache.caches if isinstance(cache, caches.CacheList) else [cache]
    return next((kind for cls, kind in KINDS.items() if cls in map(type, own)), None)


def layers_of(model):
    blocks, cache = list(model.layers), caches.make_prompt_cache(model)
    kinds = map(kind_of, cache) if len(cache) == len(blocks) else [None] * len(blocks)
    layers = [Layer(block, kind) for block, kind in zip(blocks, kinds, strict=True)]
    by_block = {id(layer.block): layer for layer in layers}
    # An indexer rotates features of its own, to choose which keys to attend to.
    ropes = {
        id(module): (module, None if "index" in path else layer)
        for layer in layers
        for path, module in layer.block.named_modules()
        if type(module).__name__.endswith(("RoPE", "RotaryEmbedding"))
    }
    running, fast_rope = [None], mx.fast.rope

    def watched(call):
        def wrapper(self, *args, **kwargs):
            if id(self) in ropes and (owner := ropes[id(self)][1]):
                owner.rotations.append((partial(call, self), args[0].shape[-1]))
            running.append(by_block.get(id(self)))
            result = call(self, *args, **kwargs)
            running.pop()
            return result

        return wrapper

    def watched_op(x, **options):
        running[-1].rotations.append((partial(fast_rope, **options), x.shape[-1]))
        return fast_rope(x, **options)

    def rope(*args, **kwargs):
        return (watched_op if running[-1] else fast_rope)(*args, **kwargs)

    modules = [*blocks, *(module for module, _ in ropes.values())]
    calls = {type(module): type(module).__call__ for module in modules}
    with ExitStack() as stack:
        for cls, call in calls.items():
            stack.enter_context(mock.patch.object(cls, "__call__", watched(call)))
        stack.enter_context(mock.patch.object(mx.fast, "rope", rope))
        model(mx.array([[1, 2]]), cache=cache)
    return layers
