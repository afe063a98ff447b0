"""accelerate on small random models: what is fused, and that every cache stays a value."""

import copy
import pickle
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import cache as caches
from mlx_lm.models import llama
from mlx_lm.tuner.utils import linear_to_lora_layers

import architectures
from architectures import decode
from helpers import address, distance, primitives, same_bits
from mlx_fused import Rotary, accelerate, restore
from small_models import LAYERS, assert_close, pair, small, tokens

CACHES = {
    "plain": (1, caches.KVCache),
    "rotating": (1, partial(caches.RotatingKVCache, 8, keep=2)),
    "8 bits": (1, partial(caches.QuantizedKVCache, 32, 8)),
    "4 bits": (1, partial(caches.QuantizedKVCache, 32, 4)),
    "batched": (3, partial(caches.BatchKVCache, [2, 0, 1])),
    "batched and rotating": (3, partial(caches.BatchRotatingKVCache, 8, [2, 0, 1])),
}


@pytest.fixture(scope="module")
def models():
    return pair()


def new_cache(kind):
    return [CACHES[kind][1]() for _ in range(LAYERS)]


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("gpt2", {}, "it has no RoPE module"),
        ("hunyuan_v1_dense", {}, "its keys change between RoPE and the cache"),
    ],
)
def test_layer_that_cannot_be_fused_keeps_its_logits_and_the_report_says_why(name, changes, reason):
    outcome = architectures.check(small(name, **changes))
    assert outcome.is_right()
    assert (outcome.report.fused, outcome.launches) == ([], 0)
    assert str(outcome.report).startswith(
        f"mlx-fused: 0 of 2 attention layers fused\n  2 skipped: {reason}"
    )


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
def test_step_has_no_stock_rope_cache_update_or_head_norm(backend, name):
    def step(model):
        cache = caches.make_prompt_cache(model)
        for length in (2, 1):
            mx.eval(model(tokens(1, length), cache=cache))
        names = primitives(model(tokens(1, 1), cache=cache))
        norms = sum(names.count(name) for name in ("RMSNorm", "Rsqrt", "Sqrt", "AddRmsNorm"))
        return norms, {"RoPE", "Cos", "SliceUpdate"} & set(names)

    stock, fused = architectures.build(name), architectures.build(name)
    accelerate(fused)
    (stock_norms, stock_nodes), (norms, nodes) = step(stock), step(fused)
    assert stock_nodes
    assert (norms, nodes) == (stock_norms - 2 * len(stock.layers), set())


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("lazy", [False, True], ids=["stepwise", "one graph"])
@pytest.mark.usefixtures("quantized_matmul")
def test_each_cache_is_fused_and_keeps_its_class_and_state(device, models, kind, lazy):
    batch, results = CACHES[kind][0], []
    for model in models:
        cache, logits, launches = new_cache(kind), [], []
        for step, length in enumerate([3, *[1] * 14]):
            logits.append(model(tokens(batch, length, step), cache=cache)[:, -1])
            if not lazy:
                launches.append(primitives(logits[-1]).count("RopeCache"))
                mx.eval(logits)
        # A rotating cache takes the prompt's own arrays as its first ones, with no write.
        stock_calls = 15 if model is models[0] else int("rotating" in kind)
        assert launches == ([] if lazy else [0] * stock_calls + [2] * (15 - stock_calls))
        results.append((mx.stack(logits), cache[1]))
    (expected, stock_cache), (got, cache) = results
    # A last-bit difference in a key can move it to the next quantization step.
    assert_close(got, expected, {"8 bits": 0.01, "4 bits": 0.1}.get(kind, 1e-4))
    assert type(cache) is type(stock_cache)

    def summary(x):
        return (x.shape if x.ndim > 1 else x.tolist()) if isinstance(x, mx.array) else x

    assert tree_flatten(tree_map(summary, cache.state)) == tree_flatten(
        tree_map(summary, stock_cache.state)
    )


def test_cache_grows_and_is_written_in_place_in_between(device, models):
    logits = []
    for model in models:
        cache, held = new_cache("plain"), []
        mx.eval(model(tokens(1, 252), cache=cache))
        for step in range(9):
            logits.append(model(tokens(1, 1, step), cache=cache))
            mx.eval(logits)
            mx.synchronize()
            held.append(address(cache[0].keys))
    assert_close(mx.stack(logits[9:]), mx.stack(logits[:9]))
    assert [len(set(part)) for part in (held[:4], held[5:])] == [1, 1]


def test_deep_copy_keeps_every_bit_while_the_original_goes_on(device, models):
    model, cache = models[1], new_cache("plain")
    for length in (3, 1, 1):
        mx.eval(model(tokens(1, length), cache=cache))
    twin, snapshot = copy.deepcopy(cache), mx.array(cache[0].keys)
    mx.eval(snapshot)
    mx.eval(model(tokens(1, 1), cache=cache))
    assert same_bits(twin[0].keys, snapshot)


ACTIONS = ("step", "step", "step", "chunk", "copy", "trim", "save", "pickle", "merge", "evaluate")


@settings(max_examples=30)
@given(
    st.sampled_from(["plain", "rotating"]),
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 3)), min_size=8, max_size=25),
)
def test_any_use_of_prompt_caches_gives_the_stock_logits(device, models, tmp_path, kind, script):
    def play(model):
        make = caches.KVCache if kind == "plain" else partial(caches.RotatingKVCache, 6)
        live = [[make() for _ in model.layers]]
        logits = [model(tokens(1, 3), cache=live[0])[0]]
        for seed, (action, which) in enumerate(script):
            cache = live[which % len(live)]
            if action in ("step", "chunk"):
                logits.append(model(tokens(1, 1 + (action == "chunk"), seed), cache=cache)[0])
            elif action == "copy":
                live.append(copy.deepcopy(cache))
            elif action == "trim" and cache[0].offset > 2:
                caches.trim_prompt_cache(cache, 2)
            elif action == "save":
                path = str(tmp_path / f"{seed}.safetensors")
                caches.save_prompt_cache(path, cache)
                live.append(caches.load_prompt_cache(path))
                mx.eval([layer.state for layer in live[-1]])
            elif action == "pickle":
                live.append(pickle.loads(pickle.dumps(cache)))
            elif action == "merge":
                batch = [layer.merge([layer]) for layer in cache]
                for index in range(4):
                    logits.append(model(tokens(1, 1, seed + index), cache=batch)[0])
                    if index == 1:
                        live.append([layer.extract(0) for layer in batch])
            elif action == "evaluate":
                mx.eval(logits)
        return mx.concatenate([*logits, *(model(tokens(1, 1), cache=cache)[0] for cache in live)])

    assert_close(play(models[1]), play(models[0]))


class Meddling(llama.Attention):
    """Changes one of its arrays in place, between RoPE and the cache."""

    def __call__(self, x, mask=None, cache=None):
        projections = {"q": self.q_proj, "k": self.k_proj, "v": self.v_proj}
        a = {n: mx.unflatten(p(x), -1, (-1, 32)).swapaxes(1, 2) for n, p in projections.items()}
        a["rotated q"], a["rotated k"] = (self.rope(a[name], offset=cache.offset) for name in "qk")
        a[self.victim] *= 3
        keys, values = cache.update_and_fetch(a["rotated k"], a["v"])
        out = mx.fast.scaled_dot_product_attention(
            a["rotated q"], keys, values, scale=0.2, mask=mask
        )
        return self.o_proj(out.swapaxes(1, 2).flatten(2))


@pytest.mark.parametrize("victim", ["q", "k", "v", "rotated q", "rotated k"])
def test_model_that_changes_an_array_in_place_keeps_its_logits(victim):
    model = small("llama")
    for layer in model.layers:
        layer.self_attn.__class__, layer.self_attn.victim = Meddling, victim
    outcome = architectures.check(model)
    assert outcome.is_right()
    assert (outcome.launches == 0) == (victim == "rotated k")


def test_twice_is_harmless_and_restore_undoes_it():
    model = small("qwen3")
    classes, expected = [type(module) for module in model.modules()], decode(model)[0]
    assert accelerate(model) == accelerate(model)
    assert accelerate(model).fused == [f"model.layers.{i}.self_attn" for i in range(2)]
    assert decode(model)[1]["RopeCache"] == 2
    assert repr(Rotary.from_module(model.layers[0].self_attn.rope)) == "Rotary(32, base=10000.0)"
    restore(model)
    assert [type(module) for module in model.modules()] == classes
    assert same_bits(decode(model)[0], expected)


def test_copied_model_is_accelerated_and_independent(models):
    twin = copy.deepcopy(models[1])
    assert decode(twin)[1]["RopeCache"] == 2
    restore(twin)
    assert [decode(one)[1]["RopeCache"] for one in (twin, models[1])] == [0, 2]


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_pickle_of_an_accelerated_model_holds_a_stock_one(paged, protocol):
    stock, model = pair("qwen3", {"paged": paged})
    stored = pickle.dumps(model, protocol)
    assert b"mlx_fused" not in stored
    loaded = pickle.loads(stored)
    assert [*map(type, loaded.modules())] == [*map(type, stock.modules())]
    assert same_bits(decode(loaded)[0], decode(stock)[0])
    assert decode(model)[1]["RopeCache"] == LAYERS


def test_parameters_and_saved_weights_are_unchanged(models, tmp_path):
    models[1].save_weights(str(tmp_path / "weights.safetensors"))
    saved, expected = (
        mx.load(str(tmp_path / "weights.safetensors")),
        dict(tree_flatten(models[0].parameters())),
    )
    assert saved.keys() == expected.keys()
    assert all(same_bits(saved[name], expected[name]) for name in saved)


@pytest.mark.parametrize("with_cache", [False, True])
def test_lora_trains_as_before_and_then_decodes_fused(with_cache):
    def train(model):
        mx.random.seed(1)
        model.freeze()
        linear_to_lora_layers(model, 2, {"rank": 2, "scale": 1.0, "dropout": 0.0})

        def loss():
            cache = new_cache("plain") if with_cache else None
            return sum(model(tokens(1, n), cache=cache).square().mean() for n in (3, 1, 1))

        gradients = nn.value_and_grad(model, loss)()[1]
        model.update(tree_map(mx.subtract, model.trainable_parameters(), gradients))
        return [x for _, x in tree_flatten(gradients)], *decode(model)

    (expected_gradients, expected, _), (gradients, logits, graph) = map(train, pair())
    assert any(x.any() for x in gradients)
    assert max(map(distance, gradients, expected_gradients)) < 1e-6
    assert graph["RopeCache"] == 2
    assert_close(logits, expected)


def test_anything_but_a_module_is_refused():
    with pytest.raises(
        TypeError, match=r"\[accelerate\] model must be an mlx.nn.Module, but got tuple"
    ):
        accelerate((small("llama"), "tokenizer"))
