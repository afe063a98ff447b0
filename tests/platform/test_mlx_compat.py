"""Each piece of csrc/mlx_compat. A failure here means that MLX's internals have moved."""

import ctypes
import re
from array import array
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.cache import BatchKVCache, make_prompt_cache

from architectures import build, if_reliable
from helpers import address, call_arguments, normal, primitives, same_bits
from mlx_fused import _build, accelerate, rope_pool_fused
from mlx_fused._extension import ext
from probe import launches, probing
from small_models import LAYERS, assert_close, pair, small, tokens
from toolchain import MLX_ROOT, ROOT, require, run, unpacked_wheels
from versions import skip_old_mlx_lm

# graph.h


def test_tracing_is_seen_inside_every_transform_and_nowhere_else():
    seen = []

    def function(x):
        seen.append(ext.is_tracing())
        return x.sum()

    for transform in (mx.compile, mx.grad, mx.vmap, lambda f: f):
        transform(function)(mx.ones((2, 2)))
    assert seen == [True, True, True, False]


def updated(x, index):
    x[index] = 1.0
    return x


# Each makes a [16, 2, 64] pool from an array of the shape beside it.
VIEWS = {
    "AsStrided": ((2048,), lambda x: mx.as_strided(x, (16, 2, 64))),
    "Contiguous": ((16, 2, 64), mx.contiguous),
    "Copy": ((16, 2, 64), lambda x: +x),
    "DynamicSliceUpdate": (
        (16, 2, 64),
        lambda x: mx.slice_update(x, mx.ones((1, 2, 64)), mx.array([0]), [0]),
    ),
    "ExpandDims": ((16, 2, 64), lambda x: x[None].squeeze(0)),
    "Flatten": ((4, 4, 2, 64), lambda x: x.flatten(0, 1)),
    "Reshape": ((2048,), lambda x: x.reshape(16, 2, 64)),
    "Scatter": ((16, 2, 64), lambda x: updated(x, mx.array([0, 2])).at[mx.array([1])].add(1)),
    "Slice": ((32, 2, 64), lambda x: x[16:]),
    "SliceUpdate": ((16, 2, 64), lambda x: updated(x, slice(0, 1))),
    "Split": ((32, 2, 64), lambda x: mx.split(x, 2)[1]),
    "Squeeze": ((1, 16, 2, 64), lambda x: x.squeeze(0)),
    "StopGradient": ((16, 2, 64), mx.stop_gradient),
    "Transpose": ((2, 16, 64), lambda x: x.swapaxes(0, 1)),
    "Unflatten": ((16, 128), lambda x: mx.unflatten(x, 1, (2, 64))),
    "View": ((16, 2, 64), lambda x: x.view(mx.int32).view(mx.float32)),
}


def test_every_view_that_is_followed_is_tested():
    listed = re.search(
        r"kViews\[\] = {(.*?)}", (ROOT / "csrc/mlx_compat/graph.cpp").read_text(), re.S
    )
    assert set(re.findall(r"\w+", listed[1])) == VIEWS.keys()


@pytest.mark.parametrize("name", VIEWS)
def test_dependency_is_found_behind_a_view(device, name):
    if name == "Copy" and not hasattr(mx.array, "__pos__"):
        pytest.skip("this MLX has no unary plus, with which Python makes that primitive")
    shape, view = VIEWS[name]
    pool = view(mx.depends(mx.zeros(shape), [normal(4).sum()]))
    assert name in primitives(pool)
    with probing():
        mx.eval(rope_pool_fused(**call_arguments(v_pool=pool)))
        assert [launch.waits_for for launch in launches()] == [1]


@pytest.mark.parametrize(("which", "expected"), [(0, 3), (1, 4)])
def test_depends_of_several_arrays_keeps_each_with_its_own_past(device, which, expected):
    readers = [normal(4, seed=seed).sum() for seed in range(3)]
    earlier = mx.depends(mx.zeros((16, 2, 64)), [normal(5).sum()])
    pool = mx.depends([mx.zeros((16, 2, 64)), earlier], readers)[which]
    with probing():
        mx.eval(rope_pool_fused(**call_arguments(v_pool=pool)))
        assert [launch.waits_for for launch in launches()] == [expected]


@pytest.mark.parametrize("evaluated", [False, True])
def test_uploaded_array_is_unused_once_its_readers_and_views_are_gone(device, evaluated):
    x = ext.upload(array("i", range(100)).tobytes())
    assert ext.is_unused(x)
    view = x[10:]
    total = view.sum()
    assert not ext.is_unused(x)
    if evaluated:
        assert total.item() == sum(range(10, 100))
        mx.synchronize()
        assert not ext.is_unused(x)
    del view, total
    assert ext.is_unused(x)


def test_mask_is_known_by_its_graph_and_so_never_evaluated(device):
    model = small()
    accelerate(model)
    cache = [BatchKVCache([0, 2]) for _ in model.layers]
    mx.eval(model(tokens(2, 3), cache=cache))
    assert "LessEqual" in primitives(cache[0].make_mask(1))
    assert "LessEqual" not in primitives(model(tokens(2, 1), cache=cache))


STRIDED = {
    "dense": lambda x: x,
    "reversed": lambda x: mx.contiguous(x[..., ::-1])[..., ::-1],
    "every other": lambda x: mx.repeat(x, 2, axis=-1)[..., ::2],
    "features first": lambda x: mx.contiguous(x.T).T,
    "one for all rows": lambda x: mx.broadcast_to(x[:1], x.shape),
}


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize("strided", STRIDED.values(), ids=STRIDED.keys())
def test_decoding_step_reads_projections_without_their_views(backend, name, strided):
    def step(model):
        for attention in (layer.self_attn for layer in model.layers):
            for part in ("q_proj", "k_proj", "v_proj"):
                attention[part] = nn.Sequential(attention[part], strided)
        cache = make_prompt_cache(model)
        mx.eval(model(tokens(3, 2), cache=cache))
        return model(tokens(3, 1), cache=cache)

    stock, paged = pair(name, {"paged": True})
    with mx.stream(mx.cpu):  # On CUDA, stock MLX gets the broadcast wrong.
        expected = step(stock)
    got = step(paged)
    names = primitives(got)
    # Each layer reshapes the result of attention, and the step its tokens, slots and table.
    assert strided is not STRIDED["dense"] or names.count("Reshape") == LAYERS + 3
    assert names.count("RopeCache") == LAYERS
    assert_close(got, expected)


# graph.h and rms_norm.h


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "gemma3_text",
        if_reliable("llama4"),
        "gpt_oss",
        pytest.param(
            "phi3/phi-4-mini", marks=skip_old_mlx_lm("applies a gain by assigning to a slice")
        ),
    ],
)
def test_norms_gains_and_transposes_are_read_back_out_of_the_graph(device, name):
    # Qwen3 normalises before its transpose, Gemma after, and Llama 4 after its rotation. gpt-oss
    # multiplies whole heads by a gain, and Phi-4 a part of each.
    model = build(name)
    fused = len(accelerate(model).fused)
    cache = make_prompt_cache(model)
    for length in (2, 1):
        mx.eval(model(tokens(1, length), cache=cache))
    logits = model(mx.array([[5]]), cache=cache)
    assert primitives(logits).count("RopeCache") == fused > 0
    # Behind the first layer's keys there is only the norm of its input.
    behind = primitives(cache[0].keys)
    assert [behind.count(name) for name in ("RMSNorm", "Rsqrt")] in ([1, 0], [0, 1])
    assert not {"SliceUpdate", "RoPE", "Cos"} & set(behind)
    assert behind.count("Multiply") <= (4 if device == "cpu" else 1)


# buffers.h


def test_evaluating_one_output_evaluates_its_siblings(device):
    outputs = rope_pool_fused(**call_arguments())
    mx.eval(outputs[1])
    assert primitives(*outputs) == []


def test_inputs_that_nobody_holds_give_their_buffers_to_the_outputs(backend):
    arguments = call_arguments()
    expected = rope_pool_fused(**call_arguments())[:2]
    addresses = [address(arguments[name]) for name in "qk"]
    outputs = rope_pool_fused(**arguments)[:2]
    del arguments
    assert [address(x) for x in outputs] == addresses
    assert all(map(same_bits, outputs, expected))


@pytest.mark.parametrize("held", [False, True])
def test_fused_write_takes_the_buffer_over_only_if_nothing_holds_it(device, held):
    model = small()
    accelerate(model)
    cache = make_prompt_cache(model)
    mx.eval(model(tokens(1, 2), cache=cache))
    mx.synchronize()
    before, other = address(cache[0].keys), cache[0].keys[:] if held else None
    mx.eval(model(tokens(1, 1), cache=cache), other)
    assert (address(cache[0].keys) == before) == (not held)


# cuda.h and include/fmt


def test_cuda_outputs_are_device_memory_and_not_managed():
    if not mx.cuda.is_available():
        pytest.skip("MLX has no CUDA GPU here")
    is_managed, attribute = ctypes.c_uint(2), 8  # CU_POINTER_ATTRIBUTE_IS_MANAGED
    held = call_arguments(tokens=64, capacity=256)
    mx.synchronize()
    mx.clear_cache()  # MLX recycles a buffer whatever its kind.
    out = rope_pool_fused(**held)[0]
    assert address(out) != address(held["q"])
    ask = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    assert ask(ctypes.byref(is_managed), attribute, ctypes.c_uint64(address(out))) == 0
    assert is_managed.value == 0


def test_cuda_back_end_needs_only_what_mlx_exports():
    if not _build.HAS_CUDA:
        pytest.skip("the package was built without CUDA")
    require("nm", how="apt-get install binutils")
    wheel = f"mlx-cuda-13=={mx.__version__}"
    has_cuda = mx.cuda.is_available()
    mlx = MLX_ROOT if has_cuda else unpacked_wheels(wheel.replace("==", "-"), wheel) / "mlx"

    def symbols(which, library):
        lines = run("nm", "--dynamic", "--just-symbols", which, library).split()
        return {name for name in lines if "3mlx4core" in name}

    needed = symbols("--undefined-only", Path(_build.__file__).with_name("libmlx_fused_cuda.so"))
    assert needed
    assert not needed - symbols("--defined-only", mlx / "lib/libmlx.so")


def test_cuda_headers_need_nothing_of_fmt_but_format():
    headers = [
        (MLX_ROOT / "include/mlx/backend/cuda") / f"{name}.h" for name in ("device", "lru_cache")
    ]
    assert set(re.findall(r"fmt::\w+", "".join(path.read_text() for path in headers))) == {
        "fmt::format"
    }


# metal.h. MLX ships only the encoder's header, so this pins the members that the mock imitates.


def test_metal_encoder_still_counts_the_sizes_of_buffers_that_it_has_not_seen():
    header = (MLX_ROOT / "include/mlx/backend/metal/device.h").read_text()
    encoder = re.search(r"class MLX_API CommandEncoder {.*?\n};", header, re.S)[0]
    counters = re.findall(r"(?:int|size_t) (buffer_\w+)\{0};", encoder)
    assert counters == ["buffer_ops_", "buffer_sizes_"]
    assert re.search(r"unordered_set<const void\*> all_inputs_;", encoder)
