"""vllm-metal's caches and metadata, as its own code made them, through the example's layer."""

import json
import runpy
from collections import defaultdict
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from helpers import address, normal, primitives
from mlx_fused import Rotary
from mlx_fused._tools.families.attention.oracle import attend, visible
from mlx_fused._tools.families.rope.oracle import RotarySpec, rotate
from mlx_fused._tools.verify.oracle import rms_norm
from references.record_vllm_metal import RECORD
from toolchain import ROOT

EXAMPLE = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/vllm_metal_layer.py")))
RECORDED = json.loads(RECORD.read_text())
HEADS = 4

# For each layer: its cache, its head size and what it has. "shared" is laid out as Gemma 4 is: its
# windowed layers are narrower than their cache, and its last layers write nothing.
LAYERS = {
    "plain": [(0, 64, ""), (1, 64, "qk_norm")],
    "large blocks": [(0, 64, "qk_norm")],
    "windowed": [(0, 32, "sinks"), (1, 64, "sinks"), (2, 32, "")],
    "shared": [
        (0, 32, "qk_norm v_norm"),
        (1, 64, "qk_norm v_norm k_is_v"),
        (0, 32, "qk_norm reuses"),
        (1, 64, "qk_norm reuses"),
    ],
}
TOLERANCES = {mx.float32: 1e-5, mx.float16: 3e-3, mx.bfloat16: 3e-2}


def exact(x):
    return None if x is None else np.array(x.astype(mx.float32), np.float64)


def layer_of(size, has, window, dtype):
    norms = [1 + 0.2 * normal(size, dtype=dtype, seed=seed) for seed in (1, 2)]
    return EXAMPLE.Layer(
        Rotary(size, base=1e4),
        size**-0.5,
        window,
        *(norms if "qk_norm" in has else ()),
        has_v_norm="v_norm" in has,
        sinks=normal(HEADS) if "sinks" in has else None,
    )


def metadata(group):
    arrays = {k: mx.array(v[0], getattr(mx, v[1])) for k, v in group.items() if k != "block_size"}
    return SimpleNamespace(block_size=group["block_size"], **arrays)


def oracle(layer, q, kv, requests, history):
    """Knows only which request each token is of. `history` has each request's keys and values."""

    def prepared(x, weight, positions):
        x = exact(x) if weight is None else rms_norm(exact(x), exact(weight), layer.eps)
        return rotate(x, positions, RotarySpec(x.shape[-1]))[0]

    outputs, first = [], 0
    for name, new in requests.items():
        own, (keys, values) = slice(first, first := first + new), history[name]
        length = len(keys) + (new if kv else 0)
        positions = np.arange(length - new, length)
        if kv:
            v = exact(kv[1][own])
            keys += list(prepared(kv[0][own], layer.k_norm, positions))
            values += list(rms_norm(v, 1.0, layer.eps) if layer.has_v_norm else v)
        mask = visible(new, length, 0, True, None if layer.window < 0 else layer.window)
        arrays = prepared(q[own], layer.q_norm, positions), np.stack(keys), np.stack(values)
        outputs.append(attend(*arrays, mask, layer.scale, sinks=exact(layer.sinks))[0])
    return np.concatenate(outputs)


@pytest.mark.parametrize("model", LAYERS)
def test_steps_match_the_oracle_and_copy_no_cache(backend, dtype, model):
    caches, seeds = RECORDED[model]["caches"], iter(range(1000))
    # NaN stands for what earlier requests have left in their blocks.
    arrays = {one["array"]: [mx.full(one["shape"], mx.nan, dtype) for _ in "kv"] for one in caches}
    addresses = [address(x) for pair in arrays.values() for x in pair]
    histories = [defaultdict(lambda: ([], [])) for _ in caches]
    for step in RECORDED[model]["steps"]:
        positions, got, expected = EXAMPLE.positions_of(step["offsets"], step["cu_seqlens"]), [], []
        for index, size, has in LAYERS[model]:
            cache = caches[index]
            layer = layer_of(size, has, cache["window"], dtype)
            q, k, v = (
                normal(positions.size, heads, size, dtype=dtype, seed=next(seeds))
                for heads in (HEADS, *[cache["shape"][2]] * 2)
            )
            kv = None if "reuses" in has else (k, k if "k_is_v" in has else v)
            views = [x.reshape(cache["shape"]) for x in arrays[cache["array"]]]
            meta = metadata(step["groups"][cache["group"]])
            out, arrays[cache["array"]] = EXAMPLE.attend(layer, q, kv, views, positions, meta)
            got.append(out)
            expected.append(oracle(layer, q, kv, step["requests"], histories[index]))
        assert primitives(*got).count("PagedAttention") == len(got)
        mx.eval(got, arrays)
        for ours, right in zip(got, expected, strict=True):
            assert np.abs(exact(ours) - right).max() < TOLERANCES[dtype]
    assert [address(x) for pair in arrays.values() for x in pair] == addresses
