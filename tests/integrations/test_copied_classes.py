"""Copies of mlx-lm's caches and RoPE modules in another package, faithful ones and altered ones."""

import inspect
import itertools
import sys
from types import ModuleType

import mlx.core as mx
import pytest
from mlx_lm.models import cache as stock_caches
from mlx_lm.models import rope_utils

from architectures import counted
from helpers import normal
from mlx_fused import Rotary, accelerate
from small_models import LAYERS, assert_close, small, tokens

NUMBERS = itertools.count()


@pytest.fixture
def copy_of(monkeypatch):
    """Compiles a module's source as a package of its own, with one piece of a class replaced."""

    def copy_of(original, name, old="", new="", more=""):
        source = inspect.getsource(getattr(original, name))
        assert old in source
        module = ModuleType(f"other_package_{next(NUMBERS)}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        whole = inspect.getsource(original).replace("from .", "from mlx_lm.models.")
        exec(whole.replace(source, source.replace(old, new, 1) + more), vars(module))
        return getattr(module, name)

    return copy_of


def run(model, make, batch=1):
    """The logits of a prompt and of steps that wrap a window, and the last step's fused layers."""
    cache, logits = [make() for _ in range(LAYERS)], []
    for step, length in enumerate((3, *[1] * 6)):
        new, graph = counted(model, tokens(batch, length, step), cache)
        mx.eval(new)
        logits.append(new)
    return mx.concatenate(logits, axis=1), graph["RopeCache"]


def accelerated_with(make):
    model = small()
    model.make_cache = lambda: [make() for _ in range(LAYERS)]
    return model, accelerate(model)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("KVCache", ()),
        ("ChunkedKVCache", (64,)),
        ("QuantizedKVCache", (32, 8)),
        ("RotatingKVCache", (6, 2)),
        ("BatchKVCache", ([0, 1],)),
        ("BatchRotatingKVCache", (6, [0, 1])),
    ],
)
def test_every_cache_of_the_package_fuses_though_the_model_makes_only_one(
    device, quantized_matmul, copy_of, name, arguments
):
    plain = copy_of(stock_caches, "KVCache")
    cls = getattr(sys.modules[plain.__module__], name)
    model, report = accelerated_with(plain)
    got, launches = run(model, lambda: cls(*arguments), batch=2)
    assert len(report.fused) == launches == LAYERS
    expected, _ = run(small(), lambda: cls(*arguments), batch=2)
    assert_close(got[0], expected[0], 1e-2 if name == "QuantizedKVCache" else 1e-4)


def test_a_class_of_another_name_fuses_and_is_not_paged(device, copy_of):
    cls = type("Memory", (copy_of(stock_caches, "KVCache"),), {"step": 64, "__module__": "other"})
    model, _ = accelerated_with(cls)
    assert run(model, cls)[1] == LAYERS
    reasons = accelerate(model, paged=True).not_paged.values()
    assert set(reasons) == {"its cache is a Memory of other"}


def test_caches_in_a_list_of_the_package_fuse(device, copy_of):
    plain = copy_of(stock_caches, "KVCache")
    model = small("deepseek_v32")
    as_list = sys.modules[plain.__module__].CacheList
    expected = accelerate(model).fused
    model.make_cache = lambda: [as_list(plain(), plain()) for _ in model.layers]
    assert accelerate(model).fused == expected != []


WRITE = "self.values[..., prev : self.offset, :] = values"
ALTERED = {
    "scales its values": (WRITE, f"{WRITE} * 2"),
    "swaps keys for values": (WRITE, WRITE.replace("= values", "= keys")),
    "changes after a few tokens": (WRITE, f"{WRITE} * (1 + (prev > 5))"),
    "rounds its values": (WRITE, f"{WRITE}.astype(mx.bfloat16)"),
    "has its offset as a property": (
        "",
        "",
        "\n    offset = property(lambda s: s.at, lambda s, at: setattr(s, 'at', at))\n",
    ),
}


@pytest.mark.parametrize("change", ALTERED.values(), ids=ALTERED.keys())
def test_a_cache_that_updates_itself_in_its_own_way_does_so_and_fuses(copy_of, change):
    cls = copy_of(stock_caches, "KVCache", *change)
    model, report = accelerated_with(cls)
    got, launches = run(model, cls)
    assert len(report.fused) == launches == LAYERS
    assert_close(got, run(small(), cls)[0], 1e-3)


def test_a_window_that_wraps_to_another_row_does_so_and_fuses(copy_of):
    cls = copy_of(stock_caches, "RotatingKVCache", "self._idx = self.keep\n", "self._idx = 0\n")
    got, launches = run(accelerated_with(lambda: cls(6, 2))[0], lambda: cls(6, 2))
    assert launches == LAYERS
    assert_close(got, run(small(), lambda: cls(6, 2))[0])


@pytest.mark.parametrize("in_place", [False, True])
def test_offsets_that_a_model_holds_move_on_only_if_the_class_moves_them(copy_of, in_place):
    spellings = ["self.offset = self.offset + keys.shape[2]", "self.offset += keys.shape[2]"]
    source = inspect.getsource(stock_caches.BatchKVCache)
    old = next(one for one in spellings if one in source)
    cls = copy_of(stock_caches, "BatchKVCache", old, spellings[in_place])
    model, _ = accelerated_with(lambda: cls([0]))
    cache = model.make_cache()
    mx.eval(model(tokens(1, 3), cache=cache))
    held = cache[0].offset
    assert counted(model, tokens(1, 1), cache)[1]["RopeCache"] == LAYERS
    assert (held.item(), cache[0].offset.item()) == (3 + in_place, 4)


ROPES = {
    "Llama3RoPE": {"scaling_config": {"factor": 8.0}},
    "YarnRoPE": {"scaling_factor": 4.0},
    "SuScaledRoPE": {"long_factor": [2.0] * 16},
}


@pytest.mark.parametrize("name", ROPES)
def test_a_copy_of_a_rope_module_gives_the_rotation_of_the_original(device, copy_of, name):
    x, positions = normal(3, 2, 48), mx.array([0, 7, 100_000])
    ours, theirs = (
        Rotary.from_module(cls(32, **ROPES[name]))(x, positions)
        for cls in (copy_of(rope_utils, name), getattr(rope_utils, name))
    )
    assert mx.array_equal(ours, theirs)


CALL = "        return mx.fast.rope(\n"
ALTERED_ROPES = {
    "shifts its positions": ("offset=offset", "offset=offset + 1"),
    "scales what it does not rotate": (CALL, f"        x = self.mscale * x\n{CALL}"),
    "branches on the position": (CALL, f"        x = -x if offset > self.dims else x\n{CALL}"),
    "branches on the length": (CALL, f"        x = -x if x.shape[2] > self.dims else x\n{CALL}"),
    "adds a bias": (CALL, f"        x = x + 0.1\n{CALL}"),
}


@pytest.mark.parametrize("change", ALTERED_ROPES.values(), ids=ALTERED_ROPES.keys())
def test_a_rope_module_that_does_more_than_rotate_is_refused_whatever_its_name(copy_of, change):
    module = copy_of(rope_utils, "Llama3RoPE", *change)(32, **ROPES["Llama3RoPE"])
    module.mscale = 1.5
    with pytest.raises(TypeError, match="another that only rotates, but got Llama3RoPE"):
        Rotary.from_module(module)
