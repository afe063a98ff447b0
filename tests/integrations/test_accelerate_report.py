"""The report of accelerate says what a step launches, and a failure leaves no trace."""

import sys
import types
from collections import OrderedDict, deque
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import cache as caches
from mlx_lm.models import llama

import architectures
from helpers import primitives
from mlx_fused import accelerate
from small_models import assert_close, small, tokens
from versions import skip_old_mlx_lm

VIEWS = {"Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}
VIEWS |= {"Unflatten", "Depends", "StopGradient", "View"}


class Wrapper(nn.Module):
    """As a vision-language model, it cannot be called with tokens alone."""

    def __init__(self, language_model):
        super().__init__()
        self.language_model = language_model

    def __call__(self, tokens, pixels, cache):
        return self.language_model(tokens, cache=cache)


class OwnCache(caches.KVCache):
    def update_and_fetch(self, keys, values):
        return super().update_and_fetch(2 * keys, values)


def launches(model, cache=None):
    cache = cache or caches.make_prompt_cache(model)
    for length in (3, 1):
        mx.eval(model(tokens(1, length), cache=cache))
    return primitives(model(tokens(1, 1), cache=cache)).count("RopeCache")


def reasons(report):
    return set(report.skipped.values())


@pytest.mark.parametrize(("name", "fused"), [("qwen3", 2), ("hunyuan_v1_dense", 0)])
def test_model_inside_wrappers_is_reported_as_it_runs(name, fused):
    model = small(name)
    report = accelerate(Wrapper(Wrapper(model)))
    assert len(report.fused) == launches(model) == fused
    assert all(path.startswith("language_model.language_model.") for path in report.fused)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_moe"])
def test_rules_and_launches_are_those_of_a_real_step(device, name, paged):
    def launched(model):
        cache = caches.make_prompt_cache(model)
        for _ in range(2):
            mx.eval(model(tokens(1, 1), cache=cache))
        return [one for one in primitives(model(mx.array([[5]]), cache=cache)) if one not in VIEWS]

    stock = launched(model := architectures.build(name))
    report = accelerate(model, paged=paged)
    ours = launched(model)
    nodes = {"rope_cache": "RopeCache", "attention": "PagedAttention", "gated_delta": "GatedDelta"}
    nodes |= {"experts": "Experts", "route": "Route", "add_rms_norm": "AddRmsNorm"}
    for_quantized = {"linear": 0, "head_products": 0}
    assert report.rules == {rule: ours.count(node) for rule, node in nodes.items()} | for_quantized
    assert report.launches == (len(stock), len(ours) + ours.count("Experts"))
    assert report.launches.ours < report.launches.stock


def test_release_of_mlx_lm_turns_nothing_off_by_its_number(monkeypatch):
    monkeypatch.setattr("mlx_lm.__version__", "1.7.0")
    report = accelerate(small(), paged=True)
    assert len(report.fused) == len(report.paged) == len(report.attention) == 2


def test_two_models_in_one_wrapper_are_both_fused():
    both = Wrapper(small())
    both.draft = small("llama")
    assert len(accelerate(both).fused) == launches(both.draft) + launches(both.language_model) == 4


@pytest.mark.parametrize("maker", ["the model", "the wrapper"])
def test_caches_of_another_class_are_reported(maker):
    whole = Wrapper(small())
    owner = whole if maker == "the wrapper" else whole.language_model
    owner.make_cache = lambda: [OwnCache(), OwnCache()]
    report = accelerate(whole)
    assert (report.fused, reasons(report)) == ([], {"its keys change between RoPE and the cache"})
    assert launches(whole.language_model, owner.make_cache()) == 0


def test_caches_that_the_package_of_the_model_makes_are_the_ones_tried(monkeypatch):
    beside = types.SimpleNamespace(make_prompt_cache=lambda model: [OwnCache(), OwnCache()])
    monkeypatch.setitem(sys.modules, "engine.models.cache", beside)
    model = small("llama")
    model.__class__ = type("Model", (llama.Model,), {"__module__": "engine.models.llama.language"})
    assert reasons(accelerate(model)) == {"its keys change between RoPE and the cache"}


def test_layer_that_no_trial_reaches_is_left_stock_with_the_error():
    attention = small().layers[0].self_attn
    stock_class, report = type(attention), accelerate(Wrapper(attention))
    assert report.fused == []
    assert reasons(report) == {
        "a trial step raised AttributeError: 'Wrapper' object has no attribute 'layers'"
    }
    assert type(attention) is stock_class


def test_layer_that_a_step_leaves_out_is_not_counted():
    model = small()
    model.spare = small().layers[0]
    report = accelerate(model)
    assert len(report.fused) == launches(model) == 2
    assert report.skipped == {"spare.self_attn": "a decoding step does not run it"}


def described(model):
    return [
        (type(m), {name: id(x) for name, x in (vars(m) | dict(m)).items()}) for m in model.modules()
    ]


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("where", ["make_cache", "a layer"])
def test_interruption_leaves_the_model_as_it_was(accelerated, where):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = small()
    model.train()
    if accelerated:
        accelerate(model)
    owner, name = (model, where) if where == "make_cache" else (model.layers[1], "mlp")
    setattr(owner, name, interrupt)
    before = described(model)
    with pytest.raises(KeyboardInterrupt):
        accelerate(model)
    assert described(model) == before


def test_trial_leaves_neither_state_nor_a_drawn_random_number():
    class Remembering(llama.Model):
        def __call__(self, inputs, cache=None):
            self.last_inputs, self.calls = inputs, self.calls + 1
            return self.dropout(super().__call__(inputs, cache))

    model = small("llama")
    model.__class__, model.calls, model.dropout = Remembering, 0, nn.Dropout()
    model.train()
    mx.random.seed(1)
    assert len(accelerate(model).fused) == 2
    drawn = mx.random.uniform()
    mx.random.seed(1)
    assert drawn == mx.random.uniform()
    assert (model.calls, "last_inputs" in model) == (0, False)
    assert all(module.training for module in model.modules())


def test_model_that_never_ran_the_init_of_a_module_is_fused():
    # As mlx-lm's recurrent_gemma is built.
    model = architectures.build("recurrent_gemma")
    del vars(model)["_training"]
    assert len(accelerate(model).fused) == launches(model) > 0


@skip_old_mlx_lm("itself fails once a chunk is full")
def test_llama4_is_fused_with_its_norm_after_rope(device):
    model = architectures.build("llama4", use_qk_norm=True)
    outcome = architectures.check(model)
    assert outcome.is_right()
    assert outcome.launches == 3 * len(model.layers) // 4


class ChangingKeys(llama.Attention):
    def __call__(self, x, mask=None, cache=None):
        q, k, v = (
            mx.unflatten(project(x), -1, (-1, 32)).swapaxes(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = (self.rope(one, offset=cache.offset) for one in (q, k))
        k, v = cache.update_and_fetch(self.change(k), v)
        out = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.2, mask=mask)
        return self.o_proj(out.swapaxes(1, 2).flatten(2))


def norm_over(x, axis):
    return x * mx.rsqrt(x.square().mean(axis, keepdims=True) + 0.3)


YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("change", "rope_scaling", "fused"),
    [
        pytest.param(lambda k: mx.fast.rms_norm(k, None, 0.3), None, 2, id="the norm"),
        pytest.param(lambda k: mx.fast.rms_norm(k, None, 0.3), YARN, 0, id="after a gain"),
        pytest.param(lambda k: mx.fast.rms_norm(k, k[0, 0, 0], 0.3), None, 0, id="weights"),
        pytest.param(lambda k: mx.fast.rms_norm(k + 1, None, 0.3), None, 0, id="of another array"),
        pytest.param(lambda k: norm_over(k, 1), None, 0, id="over the heads"),
    ],
)
def test_only_a_norm_that_commutes_with_the_rotation_is_fused(
    device, dtype, change, rope_scaling, fused
):
    model = small("llama", rope_scaling=rope_scaling)
    model.set_dtype(dtype)
    for layer in model.layers:
        layer.self_attn.__class__, layer.self_attn.change = ChangingKeys, change
    outcome = architectures.check(model)
    assert outcome.difference < max(architectures.TOLERANCE, 8 * mx.finfo(dtype).eps)
    assert outcome.launches == len(outcome.report.fused) == fused


@pytest.mark.parametrize("wrapped", [False, True])
def test_layers_of_another_package_are_reported_with_its_caches_and_fuse_with_those_of_mlx_lm(
    monkeypatch, wrapped
):
    class Plain(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        layers = property(lambda self: self.inner.layers)

        def __call__(self, tokens, cache):
            return self.inner(tokens, cache=cache)

    beside = types.SimpleNamespace(make_prompt_cache=lambda model: [OwnCache(), OwnCache()])
    monkeypatch.setitem(sys.modules, "engine.models.cache", beside)
    model = small("llama")
    theirs = type("Model", (llama.Model,), {"__module__": "engine.models.llama.language"})
    model.__class__ = type("Mine", (theirs,), {})
    report = accelerate(Plain(model) if wrapped else model)
    assert (report.fused, reasons(report)) == ([], {"its keys change between RoPE and the cache"})
    assert (launches(model, [OwnCache(), OwnCache()]), launches(model)) == (0, 2)


class Observer(nn.Module):
    def __init__(self, inner, interrupts):
        super().__init__()
        self.inner, self.interrupts = inner, interrupts
        self.total, self.pair = mx.array(0.0), (mx.array(0), [])
        self.nested, self.queue = OrderedDict(a=[mx.array(0)], b=set()), deque([1], 1)
        self.record = types.SimpleNamespace(calls=0)

    def __call__(self, x):
        self.total += x.sum((0, 1))  # This changes its shape too.
        count, seen = self.pair
        count += 1
        seen.append(x)
        self.nested["a"][0] += 1
        self.nested["b"].add(1)
        self.nested.move_to_end("a")
        self.queue.append(2)
        self.record.calls += 1
        if self.interrupts:
            raise KeyboardInterrupt
        return self.inner(x)


@pytest.mark.parametrize("interrupts", [False, True])
def test_trial_leaves_arrays_and_containers_as_they_were(interrupts):
    def contents():
        return repr([one.total, one.pair, one.nested, one.queue, one.record])

    model = small()
    attention = model.layers[0].self_attn
    one = attention.o_proj = Observer(attention.o_proj, interrupts)
    before, total = contents(), one.total
    with pytest.raises(KeyboardInterrupt) if interrupts else nullcontext():
        assert len(accelerate(model).fused) == 2
    assert contents() == before
    assert one.total is total


@pytest.mark.parametrize("prompt", [0, 5])
def test_trial_does_not_advance_a_cache_that_is_in_use(device, prompt):
    stock, model = small(), small()
    accelerate(model)
    stock_cache, live = (caches.make_prompt_cache(one) for one in (stock, model))
    model.make_cache = lambda: live
    for length in (prompt, 1, 1) if prompt else ():
        mx.eval(stock(tokens(1, length), cache=stock_cache), model(tokens(1, length), cache=live))
    assert len(accelerate(model).fused) == 2
    assert [one.offset for one in live] == [one.offset for one in stock_cache]
    for length in (1, 2, 1):
        assert_close(model(tokens(1, length), live), stock(tokens(1, length), stock_cache))
