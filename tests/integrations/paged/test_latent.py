"""MLA reads its pools in place, and what only looks like it keeps its values."""

import itertools

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import make_prompt_cache

from architectures import build, decode, decode_without_a_cache, serve, serve_without_a_cache
from helpers import normal, primitives
from mlx_fused import accelerate
from paged_caches import merged, prompted
from small_models import assert_close, tokens
from versions import skip_old_mlx_lm

UNTUNED = {"paged": True, "tune": False}  # At these sizes, stock may win a race.
SIZES = {"kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 32}
HEADS = "embed_q", "unembed_out"  # The modules with weights for each head.
NAMES = ["deepseek_v3", pytest.param("mistral4", marks=skip_old_mlx_lm("has no such model"))]


def latent_model(name="deepseek_v3", **changes):
    return build(name, num_hidden_layers=2, **SIZES | changes)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("new", [1, 4, 16])
def test_step_of_a_ragged_batch_gathers_nothing(device, name, bits, new):
    model, stock = latent_model(name), latent_model(name)
    accelerate(model, **UNTUNED, **{"kv_bits": bits, "kv_group_size": 32} if bits else {})
    prompts, more = [tokens(1, n, n) for n in (300, 3, 40)], tokens(3, new)
    caches = [make_prompt_cache(model) for _ in prompts]
    mx.eval([model(one, cache=cache) for one, cache in zip(prompts, caches, strict=True)])
    got = model(more, cache=merged(caches))
    graph = primitives(got)
    assert (graph.count("PagedAttention"), graph.count("GatherRows")) == (2, 0)
    wholes = [mx.concatenate([one, more[i : i + 1]], 1) for i, one in enumerate(prompts)]
    expected = mx.concatenate([stock(one)[:, -new:] for one in wholes])
    assert_close(got, expected, 0.02 if bits else 1e-4)


@pytest.mark.parametrize("heads", [1, 3])
def test_batches_are_served_as_without_a_cache(backend, heads):
    model = latent_model(num_attention_heads=heads, num_key_value_heads=heads)
    mx.eval(expected := serve_without_a_cache(model))
    assert len(accelerate(model, **UNTUNED).attention) == 2
    assert_close(serve(model), expected)


@pytest.mark.parametrize(("mode", "bits"), [("affine", 4), ("affine", 6), ("mxfp4", 4)])
def test_quantized_weights_are_absorbed(mode, bits):
    with mx.stream(mx.cpu):
        model = latent_model()
        heads = ("embed_q", "unembed_out")
        nn.quantize(model, 32, bits, mode=mode, class_predicate=lambda p, _: p.endswith(heads))
        mx.eval(expected := decode_without_a_cache(model))
        accelerate(model, **UNTUNED)
        assert_close(decode(model)[0], expected)
        assert "GatherRows" not in primitives(model(tokens(1, 3), cache=prompted(model, 5)))


@pytest.mark.parametrize(
    "options",
    [{}, {"paged": True}, {"paged": True, "compile": True}],
    ids=["plain", "paged", "replayed"],
)
def test_each_head_of_a_batch_gets_its_own_quantized_weights(device, options):
    """On CUDA, stock MLX gives every head of a batch the first head's."""
    model = latent_model(v_head_dim=64)
    nn.quantize(model, 32, 4, class_predicate=lambda path, _: path.endswith(HEADS))
    whole = tokens(2, 28)
    with mx.stream(mx.cpu):
        mx.eval(expected := model(whole))
    accelerate(model, tune=False, **options)
    cache = (
        merged([make_prompt_cache(model) for _ in whole]) if options else make_prompt_cache(model)
    )
    for start, end in itertools.pairwise((0, 17, 18, 19, 20, 21, 22, 25, 28)):
        got = model(whole[:, start:end], cache=cache)
        assert_close(got, expected[:, start:end], 2e-3)


@pytest.mark.skipif(mx.metal.is_available(), reason="a Mac keeps stock's graph")
def test_batch_repeats_no_quantized_weights():
    class Heads(nn.Module):
        def __call__(self, tokens, cache=None):
            return mx.quantized_matmul(x[: len(tokens)], *weights, group_size=32)

    x, weights = normal(3, 2, 5, 64), mx.quantize(normal(2, 7, 64), 32)
    mx.eval(x, weights)
    with mx.stream(mx.cpu):
        (model := Heads()).layers = []
        expected = model(tokens(3, 1))
        accelerate(model)
        got = model(tokens(3, 1))
        assert ["Broadcast" in primitives(one) for one in (expected, got)] == [True, False]
        assert_close(got, expected)


def test_weights_that_are_quantized_after_accelerate_are_not_repeated_either(device):
    early, late = latent_model(v_head_dim=64), latent_model(v_head_dim=64)
    accelerate(late, tune=False)
    for model in (early, late):
        nn.quantize(model, 32, 4, class_predicate=lambda path, _: path.endswith(HEADS))
        mx.eval(model.parameters())
    with mx.stream(mx.cpu):
        mx.eval(expected := early(tokens(2, 1)))
    accelerate(early, tune=False)
    got, usual = (model(tokens(2, 1), cache=make_prompt_cache(model)) for model in (late, early))
    assert primitives(got).count("Broadcast") == primitives(usual).count("Broadcast")
    assert_close(got, expected, 2e-3)


def test_prompt_goes_to_stock(device):
    accelerate(model := latent_model(), **UNTUNED)
    assert "PagedAttention" not in primitives(model(tokens(1, 17), cache=prompted(model, 5)))


SCALE, LOWEST = 0.25, mx.finfo(mx.float32).min


class Layer(nn.Module):
    """The arithmetic of mlx-lm's, with any of its parts changed."""

    def __init__(self, changes):
        super().__init__()
        self.project = nn.Linear(16, 2 * 24 + 40)
        self.embed, self.unembed = normal(2, 32, 16) / 4, normal(2, 32, 8, seed=1) / 4
        self.change = lambda name, x: changes.get(name, lambda x: x)(x)

    def __call__(self, x, mask, cache):
        q, rest = mx.split(self.project(x), [48], -1)
        q, q_pe = mx.split(mx.unflatten(q, -1, (2, 24)).swapaxes(1, 2), [16], -1)
        latent, k_pe = mx.split(rest[:, None], [32], -1)
        latent, k_pe = cache.update_and_fetch(latent, k_pe)
        change = self.change
        scores = (q_pe * change("scale", SCALE)) @ change("k_pe", k_pe).swapaxes(-1, -2)
        if mask is not None:
            scores = mx.where(change("mask", mask), scores, change("lowest", LOWEST))
        k, v = change("k", latent) @ self.embed, change("v", latent) @ self.unembed
        out = mx.fast.scaled_dot_product_attention(
            q, change("keys", k), v, scale=SCALE, mask=change("scores", scores)
        )
        return out.swapaxes(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self, changes):
        super().__init__()
        mx.random.seed(0)
        self.words, self.layers = nn.Embedding(100, 16), [Layer(changes)]

    def __call__(self, ids, cache):
        x = 4 * self.words(ids)
        return self.layers[0](x, create_attention_mask(x, cache[0], return_array=True), cache[0])


NEAR_MISSES = {
    "": None,
    "scale": lambda x: 2 * x,
    "lowest": lambda _: -1.0,
    "mask": lambda x: x | (mx.arange(x.shape[-1]) % 2 == 0),
    "scores": lambda x: x + mx.arange(x.shape[-1]),
    "k_pe": lambda x: x[:, :, ::-1],
    "k": lambda x: x[:, :, ::-1],
    "v": lambda x: 2 * x,
    "keys": mx.tanh,
}


@pytest.mark.parametrize("part", NEAR_MISSES)
def test_layer_that_is_nearly_mla_keeps_its_values(device, part):
    model, stock = (Model({part: NEAR_MISSES[part]}) for _ in range(2))
    accelerate(model, **UNTUNED)
    got, expected = (one(tokens(1, 3), cache=prompted(one, 6)) for one in (model, stock))
    assert ("PagedAttention" in primitives(got)) == (not part)
    assert_close(got, expected)
