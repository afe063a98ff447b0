"""Whatever a user changes in a model, a cache or MLX still runs under accelerate."""

import copy
import functools
import pickle
from abc import ABC
from contextlib import ExitStack
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import cache as caches
from mlx_lm.models import rope_utils

from architectures import decode
from helpers import primitives
from mlx_fused import Rotary, accelerate, restore
from small_models import assert_close, small, tokens
from versions import OLD_MLX_LM

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}


def halving(function):
    """Changes the result, and wears the names of the original, as a decorator's patch does."""

    @functools.wraps(function)
    def patch(*arguments, **options):
        result = function(*arguments, **options)
        return (result[0], result[1] / 2) if isinstance(result, tuple) else result / 2

    return patch


def run(model, make_cache=caches.KVCache):
    """The logits of a prompt and four steps, and the fused launches of the last."""
    cache, logits = [make_cache() for _ in model.layers], []
    for step, length in enumerate((3, 1, 1, 1, 1)):
        mx.eval(logits)
        logits.append(model(tokens(1, length, step), cache=cache))
    return mx.concatenate(logits, axis=1), primitives(logits[-1]).count("RopeCache")


ROTATING = functools.partial(caches.RotatingKVCache, 6)
BATCHED = functools.partial(caches.BatchKVCache, [0])

# What is patched, the cache to run with, and the layers that still fuse.
PATCHES = {
    "KVCache.update_and_fetch": (caches.KVCache, "update_and_fetch", caches.KVCache, 2),
    "KVCache.keys_and_values": (caches.KVCache, "keys_and_values", caches.KVCache, 2),
    "BatchKVCache.update_and_fetch": (caches.BatchKVCache, "update_and_fetch", BATCHED, 2),
    "RotatingKVCache._update_in_place": (caches.RotatingKVCache, "_update_in_place", ROTATING, 2),
    "RoPE.__call__": (nn.RoPE, "__call__", caches.KVCache, 0),
    "mx.fast.rope": (mx.fast, "rope", caches.KVCache, 0),
    "RMSNorm.__call__": (nn.RMSNorm, "__call__", caches.KVCache, 2),
    "mx.fast.rms_norm": (mx.fast, "rms_norm", caches.KVCache, 2),
}
METHODS = ["update_and_fetch", "keys_and_values"]
if OLD_MLX_LM:
    del PATCHES["KVCache.keys_and_values"], METHODS[1]


@pytest.mark.parametrize("name", PATCHES)
@pytest.mark.parametrize("early", [True, False], ids=["before accelerate", "after it"])
def test_patch_takes_effect(monkeypatch, name, early):
    owner, attribute, make_cache, still_fused = PATCHES[name]
    model, unpatched = small(), run(small(), make_cache)[0]
    if not early:
        accelerate(model)
    monkeypatch.setattr(owner, attribute, halving(getattr(owner, attribute)))
    if early:
        accelerate(model)
    (got, launches), expected = run(model, make_cache), run(small(), make_cache)[0]
    assert not mx.allclose(expected, unpatched, atol=1e-3)
    assert_close(got, expected)
    assert launches == still_fused


@pytest.mark.parametrize("name", PATCHES)
def test_layers_fuse_again_once_a_patch_is_gone(monkeypatch, name):
    owner, attribute, make_cache, _ = PATCHES[name]
    model = small()
    accelerate(model)
    with monkeypatch.context() as patch:
        patch.setattr(owner, attribute, halving(getattr(owner, attribute)))
        run(model, make_cache)
    got, launches = run(model, make_cache)
    assert_close(got, run(small(), make_cache)[0])
    assert launches == 2


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("RoPE.__call__", "its RoPE is patched"),
        ("mx.fast.rope", "mx.fast.rope is patched"),
    ],
)
def test_report_names_the_patch_that_keeps_a_layer_stock(monkeypatch, name, reason):
    owner, attribute, *_ = PATCHES[name]
    monkeypatch.setattr(owner, attribute, halving(getattr(owner, attribute)))
    assert list(accelerate(small()).skipped.values()) == [reason] * 2


@pytest.mark.parametrize("method", METHODS)
def test_patch_on_one_cache_runs_and_stays(method):
    made = []

    def make_cache():
        cache = caches.KVCache()
        if len(made) % 2 == 0:
            setattr(cache, method, halving(getattr(cache, method)))
        made.append((cache, vars(cache).get(method)))
        return cache

    model = small()
    accelerate(model)
    got, launches = run(model, make_cache)
    assert_close(got, run(small(), make_cache)[0])
    assert launches == 2
    assert all(vars(cache).get(method) is patch for cache, patch in made)


def test_norm_class_of_the_user_runs_even_if_it_computes_the_same():
    calls = []

    class WatchedNorm(nn.RMSNorm):
        def __call__(self, x):
            calls.append(x.shape)
            return super().__call__(x)

    model = small()
    model.layers[0].self_attn.k_norm.__class__ = WatchedNorm
    accelerate(model)
    calls.clear()
    assert run(model)[1] == 2
    assert len(calls) == 5


def test_subclass_of_a_hooked_class_runs_before_and_after_restore():
    stock, model = small(), small()
    accelerate(model)
    for one in (stock, model):
        attention = one.layers[0].self_attn
        attention.__class__ = type(
            "Halved", (type(attention),), {"__call__": halving(type(attention).__call__)}
        )
    expected = run(stock)[0]
    assert len(accelerate(model).fused) == run(model)[1] == 2
    assert_close(run(model)[0], expected)
    restore(model)
    assert_close(run(model)[0], expected)


def write_to_freqs(attention):
    attention.rope._freqs[3:] = 2.0


def replace_rope(attention):
    attention.rope = nn.RoPE(32, base=7.0)


CHANGES = {
    "an update": lambda a: a.rope.update({"_freqs": a.rope._freqs * 4}),
    "an item": lambda a: a.rope.__setitem__("_freqs", a.rope._freqs * 4),
    "an attribute": lambda a: setattr(a.rope, "traditional", True),
    "an attribute, past __setattr__": lambda a: vars(a.rope).update(traditional=True),
    "a write in place": write_to_freqs,
    "a norm's epsilon": lambda a: setattr(a.k_norm, "eps", 0.5),
    "a norm's weight": lambda a: a.q_norm.update({"weight": -a.q_norm.weight}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_to_a_module_takes_effect_and_the_layer_stays_fused(device, change):
    stock, model = small(rope_scaling=LLAMA_3), small(rope_scaling=LLAMA_3)
    accelerate(model)
    before = run(model)[0]
    for one in (stock, model):
        CHANGES[change](one.layers[0].self_attn)
    (got, launches), expected = run(model), run(stock)[0]
    assert not mx.allclose(expected, before, atol=1e-3)
    assert_close(got, expected)
    assert launches == 2


def test_change_that_a_pickle_holds_takes_effect():
    stock, model = small(rope_scaling=LLAMA_3), small(rope_scaling=LLAMA_3)
    accelerate(model)
    for one in (stock, model):
        CHANGES["an update"](one.layers[0].self_attn)
    assert_close(decode(pickle.loads(pickle.dumps(model)))[0], decode(stock)[0])


def shrink_dims(attention):
    attention.rope.dims = 16


@pytest.mark.parametrize("change", [replace_rope, shrink_dims])
def test_rope_that_is_replaced_or_resized_takes_effect(change):
    stock, model = small(), small()
    accelerate(model)
    for one in (stock, model):
        change(one.layers[0].self_attn)
    assert_close(run(model)[0], run(stock)[0])


def test_rope_that_no_rotary_describes_any_more_runs_stock():
    model = small(rope_scaling=LLAMA_3)
    accelerate(model)
    model.layers[0].self_attn.rope._freqs[0] = 0.0
    assert run(model)[1] == 1


@pytest.mark.parametrize("module", [nn.RoPE(8), rope_utils.YarnRoPE(8)], ids=["MLX", "mlx-lm"])
def test_from_module_refuses_a_patched_class(monkeypatch, module):
    monkeypatch.setattr(type(module), "__call__", halving(type(module).__call__))
    with pytest.raises(TypeError, match=r"RoPE\.__call__ has been patched"):
        Rotary.from_module(module)


PARTS = {"attention": lambda a: a, "RoPE": lambda a: a.rope, "norm": lambda a: a.q_norm}


def part_of(model, part, layer=0):
    return PARTS[part](model.layers[layer].self_attn)


def assigning(cls, name, value):
    undo = ExitStack()
    undo.callback(setattr, cls, name, getattr(cls, name))
    setattr(cls, name, value)
    return undo


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("patching", [assigning, mock.patch.object], ids=["assigned", "mock"])
def test_patch_on_the_type_of_a_hooked_module_acts_as_on_a_stock_model(part, patching):
    stock, model = small(), small()
    unpatched, cls = run(stock)[0], type(part_of(stock, part))
    with patching(cls, "__call__", halving(cls.__call__)):
        expected = run(stock)[0]
    assert not mx.allclose(expected, unpatched, atol=1e-3)

    accelerate(model)
    cls = type(part_of(model, part))
    with patching(cls, "__call__", halving(cls.__call__)):
        for act in (id, accelerate, restore):
            act(model)
            assert_close(run(model)[0], expected)
    assert len(accelerate(model).fused) == run(model)[1] == 2
    assert_close(run(model)[0], unpatched)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copy_keeps_a_subclass_of_a_hooked_class(monkeypatch, part, duplicate):
    model = small()
    accelerate(model)
    module = part_of(model, part)

    class Halved(type(module), ABC):
        __qualname__ = "Halved"

        def __call__(self, *arguments, **options):
            return super().__call__(*arguments, **options) / 2

    monkeypatch.setitem(globals(), "Halved", Halved)
    module.__class__ = Halved
    expected = run(model)[0]
    assert not mx.allclose(expected, run(small())[0], atol=1e-3)
    assert isinstance(module, type(part_of(model, part, 1)))
    for act in (id, accelerate, restore):
        act(model)
        twin = duplicate(model)
        assert isinstance(part_of(twin, part), Halved)
        assert_close(run(twin)[0], expected)


class ForgetfulRoPE(nn.RoPE):
    def __getstate__(self):
        return vars(self) | {"note": None}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copy_takes_the_state_that_the_class_of_the_user_gives(duplicate):
    model = small()
    rope = part_of(model, "RoPE")
    rope.__class__, rope.note = ForgetfulRoPE, "private"
    accelerate(model)
    twin = duplicate(model)
    assert (part_of(twin, "RoPE").note, run(twin)[1]) == (None, 0 if duplicate is pickled else 2)


def rebuild_attention(model):
    old = part_of(model, "attention")
    model.layers[0].self_attn = type(old)(model.args).update(old.parameters())


def rebuild_children(model):
    attention = part_of(model, "attention")
    attention.rope = type(attention.rope)(32, base=7.0)
    attention.q_norm = type(attention.q_norm)(32)


def rebuild_and_borrow_a_class(model):
    rebuild_attention(model)
    for part in PARTS:
        part_of(model, part).__class__ = type(part_of(model, part, 1))


@pytest.mark.parametrize(
    "change", [rebuild_attention, rebuild_children, rebuild_and_borrow_a_class]
)
def test_module_built_from_a_hooked_class_runs_and_is_fused_in_its_turn(change):
    stock, model = small(), small()
    accelerate(model)
    for one in (stock, model):
        change(one)
    expected = run(stock)[0]
    assert_close(run(model)[0], expected)
    for act, launches in ((accelerate, 2), (restore, 0)):
        act(model)
        assert run(model)[1] == launches
        assert_close(run(model)[0], expected)


@pytest.mark.parametrize("early", [True, False], ids=["before accelerate", "after it"])
@pytest.mark.parametrize("holder", ["property", "__getattr__", "class attribute"])
def test_rope_setting_that_its_class_holds_is_never_stale(holder, early):
    class TunedRoPE(nn.RoPE):
        scale = 1.0

    def hold():
        if holder == "property":
            TunedRoPE.scale = property(lambda self: knob[0])
        elif holder == "__getattr__":
            del TunedRoPE.scale
            TunedRoPE.__getattr__ = lambda self, name: (
                knob[0] if name == "scale" else nn.RoPE.__getattr__(self, name)
            )

    stock, model, knob = small(), small(), [1.0]
    for one in (stock, model):
        part_of(one, "RoPE").__class__ = TunedRoPE
        del vars(part_of(one, "RoPE"))["scale"]
    for act in (hold, lambda: accelerate(model))[:: 1 if early else -1]:
        act()
    before, knob[0] = run(model)[0], 0.25
    if holder == "class attribute":
        TunedRoPE.scale = 0.25
    (got, launches), expected = run(model), run(stock)[0]
    assert not mx.allclose(expected, before, atol=1e-3)
    assert_close(got, expected)
    assert launches == 2
