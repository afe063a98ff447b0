"""The cases of the RoPE family."""

import math
from dataclasses import replace

import mlx.core as mx
import numpy as np

from ...verify.arrays import LAYOUTS
from ...verify.case import Named
from ...verify.pools import FORMATS, Pools
from .calls import AppendCall, CacheCall, PoolCall, RopeCall
from .oracle import RotarySpec

FAR = (2**31 - 1, -(2**31), 10_000_019, 131_071, -1, 0)

# Exact in float32, and of every kind that is allowed.
ODD_FREQS = [1.0, -3.0, math.inf, -math.inf, *np.geomspace(1.1, 3e9, 28, dtype=np.float32).tolist()]

ROTATIONS = {
    "traditional": RotarySpec(64, traditional=True),
    "partial": RotarySpec(32),
    "partial at the end": RotarySpec(16, start=48),
    "partial at an odd start": RotarySpec(22, start=7),
    "traditional and partial": RotarySpec(24, start=8, traditional=True),
    "traditional at an odd start": RotarySpec(26, start=3, traditional=True),
    "nothing": RotarySpec(0),
    "scaled": RotarySpec(64, base=500_000.0, scale=1 / 3),
    "custom freqs with mscale": RotarySpec(64, freqs=ODD_FREQS, mscale=1.2),
    "sectioned axes": RotarySpec(64, axes=[0] * 8 + [1] * 12 + [2] * 12),
    "interleaved axes": RotarySpec(44, axes=[i % 3 for i in range(22)], traditional=True),
    "tables": RotarySpec(64, table=50),
    "partial traditional tables": RotarySpec(20, table=50, traditional=True),
}


def _shapes() -> Named:
    yield "plain", PoolCall(heads=(32, 8), size=128)
    for size in (2, 46, 72, 80, 96, 192, 256, 512, 576, 4200):
        yield f"head size {size}", PoolCall(size=size)
    yield "odd head size", PoolCall(size=47, rotation=RotarySpec(46))
    for heads in ((1, 3), (71, 1), (0, 2), (3, 0)):
        yield f"heads {heads}", PoolCall(heads=heads, size=32)
    for tokens in (0, 1, 255, 256, 257):
        yield f"{tokens} tokens", PoolCall(tokens, size=32, pools=Pools(blocks=70))
    yield "65,537 tokens", PoolCall(65_537, (1, 1), 2, pools=Pools(blocks=16_400))
    for v_size in (1, 24, 512):
        yield f"V of size {v_size}", PoolCall(v_size=v_size)


def _strides() -> Named:
    for view in (*LAYOUTS, "projection", "broadcast"):
        yield f"inputs {view}", PoolCall(view=view)
    for view in (*LAYOUTS, "interleaved"):
        yield f"pools {view}", PoolCall(pools=Pools(view=view))
    for layout in ("NHD", "HND"):
        for view in ("contiguous", "interleaved", "outer transposed"):
            yield f"{layout} pools {view}", PoolCall(9, pools=Pools(layout, 5, 3, view))
    for dtype in (mx.int32, mx.uint32, mx.int64):
        name = str(dtype).rpartition(".")[2]
        yield f"strided {name} indices", PoolCall(index_dtype=dtype, index_view="every other")
    axes = ROTATIONS["sectioned axes"]
    for view in ("transposed", "reversed"):
        yield f"{view} positions with axes", PoolCall(rotation=axes, index_view=view)


def _slots() -> Named:
    yield "a negative slot", PoolCall(slots=(2, -1, 9))
    yield "first and last slot", PoolCall(slots=(15, 0, -(2**31)))
    yield "slots past the end", PoolCall(slots=(16, 2**31 - 1, 3))
    yield "uint32 slots past the end", PoolCall(slots=(2**32 - 1, 2**31, 3), index_dtype=mx.uint32)
    huge = (2**32 + 2, 2**63 - 1, 5 - 2**32)
    yield "int64 slots past the end", PoolCall(slots=huge, index_dtype=mx.int64)
    yield "paged slots past the end", PoolCall(slots=(15, 14, 99), pools=Pools("HND", 5, 3))
    yield "a shared slot", PoolCall(slots=(4, 5, 4))
    yield "an empty pool", PoolCall(slots=(0, -1, 1), pools=Pools(blocks=0))
    yield "empty blocks", PoolCall(slots=(0, -1, 1), pools=Pools("NHD", 3, 0))


def _rotations() -> Named:
    yield "far positions", PoolCall(6, positions=FAR)
    yield (
        "far uint32 positions",
        PoolCall(
            1, rotation=RotarySpec(64, scale=0.5), positions=[2**32 - 1], index_dtype=mx.uint32
        ),
    )
    yield (
        "far int64 positions",
        PoolCall(
            1, rotation=RotarySpec(64, scale=2**-6), positions=[2**37 - 1], index_dtype=mx.int64
        ),
    )
    for name, rotation in ROTATIONS.items():
        far = [FAR, FAR[::-1], FAR[2:] + FAR[:2]] if rotation.axes else FAR
        positions = (0, 49, 50, -1, 2**31 - 1, 7) if rotation.table else far
        yield f"rotating {name}", PoolCall(6, rotation=rotation, positions=positions)
    for name in ("partial at the end", "partial at an odd start", "nothing"):
        yield f"NaN beside {name}", PoolCall(rotation=ROTATIONS[name], data="not finite")


def _norms() -> Named:
    for size in (32, 46, 72, 96, 128, 192, 256, 512, 1024):
        yield f"norm of size {size}", PoolCall(7, size=size, norms="qk")
    for norms in "qk":
        yield f"norm of {norms} alone", PoolCall(norms=norms)
    for name in ("partial", "partial at an odd start", "traditional", "nothing", "sectioned axes"):
        yield f"norm with {name}", PoolCall(rotation=ROTATIONS[name], norms="qk")
    for view in ("odd start", "transposed", "projection"):
        yield f"norm of inputs {view}", PoolCall(size=128, view=view, norms="qk")
    for view in ("contiguous", "reversed"):
        yield (
            f"float32 norm weights {view}",
            PoolCall(norms="qk", float32_norms=True, norm_view=view),
        )
    yield "strided norm weights", PoolCall(norms="qk", norm_view="every other")
    yield "norm of large values", PoolCall(norms="qk", data="large")


def _quantized() -> Named:
    for format in FORMATS:
        pools = Pools(k_format=format, v_format=format)
        yield f"quantized {format}", PoolCall(9, size=128, pools=pools)
        flat = PoolCall(8, size=128, rotation=RotarySpec(0), pools=pools, data="flat groups")
        yield f"quantized {format} flat groups", flat
    mixed = Pools(k_format=(8, 32), v_format=(4, 64))
    for name, rotation in ROTATIONS.items():
        yield (
            f"quantized with norm and {name}",
            PoolCall(rotation=rotation, norms="qk", pools=mixed),
        )
    for layout in ("NHD", "HND"):
        yield f"quantized {layout}", PoolCall(9, pools=replace(mixed, layout=layout))
    for view in ("transposed", "reversed"):
        yield f"quantized {view}", PoolCall(view=view, pools=replace(mixed, view=view))
    yield "quantized K alone", PoolCall(size=96, v_size=7, pools=Pools(k_format=(4, 32)))
    yield "quantized V alone", PoolCall(size=46, v_size=1024, pools=Pools(v_format=(8, 128)))
    yield "quantized with skipped slots", PoolCall(4, slots=(-1, 16, 3, 2**31 - 1), pools=mixed)
    yield "quantized large values", PoolCall(pools=mixed, data="large")


def _append_kv() -> Named:
    paged = AppendCall(block_table=((6, 1), (4, -1), (0, 3)), pools=Pools("NHD", 7, 4))
    yield "plain", AppendCall()
    yield "a block table", paged
    yield "HND with a smaller V", replace(paged, pools=Pools("HND", 7, 4), v_size=24)
    yield "interleaved caches", replace(paged, pools=Pools("NHD", 7, 4, "interleaved"))
    yield "two sequences of equal length", AppendCall((2, 2), (0, 3, 6))
    yield "sequences that gain no token", AppendCall((1, 2, 3, 4), (0, 0, 6, 6, 6))
    yield "tokens with no sequence", AppendCall((1, 2), (1, 3, 4))
    yield "no sequences", AppendCall((), (0,))
    yield "no tokens", AppendCall((1, 2), (0, 0, 0), 0)
    yield "cu_seqlens past the tokens", AppendCall((0, 1), (0, 4, 2**31 - 1))
    yield "cu_seqlens not rising", AppendCall((0, 1, 2), (4, 1, -7, 6), rising=False)
    yield "past the cache", AppendCall((7, 2**31 - 2, -1), rotation=RotarySpec(64))
    yield "past the block table", replace(paged, seqlens=(7, 3, 8))
    yield "blocks past the cache", replace(paged, block_table=((7, 2**31 - 1), (2**30, 0), (1, 2)))
    huge = ((2**32 + 1, 2**62), (3, 0), (1, 2))
    yield (
        "huge int64 indices",
        replace(paged, seqlens=(3, 2**32, 2**62), block_table=huge, index_dtype=mx.int64),
    )
    yield "past the cos/sin table", AppendCall(rotation=RotarySpec(64, table=4))
    for name in ("traditional", "partial at an odd start", "custom freqs with mscale"):
        yield f"rotating {name}", replace(paged, rotation=ROTATIONS[name])
    for view in ("odd start", "transposed", "reversed"):
        yield f"inputs {view}", replace(paged, view=view, index_view=view, rotation=RotarySpec(64))
    for layout in ("NHD", "HND"):
        pools = Pools(layout, 7, 4, k_format=(4, 32), v_format=(8, 64))
        yield f"quantized {layout}", replace(paged, pools=pools, rotation=RotarySpec(32))
    counts = np.random.default_rng(0).integers(0, 3, 1000)
    starts = [0, *np.cumsum(counts).tolist()]
    many = AppendCall([1] * 1000, starts, starts[-1], pools=Pools("NHD", 1000, 3), heads=1, size=8)
    yield "1,000 sequences", many


def _rope() -> Named:
    yield "plain", RopeCall()
    shape: tuple[int, ...]
    for shape in ((3, 4, 64), (2, 3, 2, 3, 64), (2,) * 8 + (64,), (2,) * 9 + (64,)):
        for view in ("contiguous", "outer transposed"):
            offsets = list(range(5, 5 + 100 * shape[0], 100))
            call = RopeCall(shape, view=view)
            yield f"rank {len(shape)} {view}", call
            yield (
                f"rank {len(shape)} {view} with offsets",
                replace(call, offset=offsets, offset_dtype=mx.int32),
            )
    for view in (*LAYOUTS, "broadcast"):
        yield f"input {view}", RopeCall(view=view)
    decode = RopeCall((3, 4, 1, 64))
    yield "one token with an int offset", decode
    yield "one token with a scalar offset", replace(decode, offset_dtype=mx.int32)
    yield "one token with a one-element offset", replace(decode, offset=[9], offset_dtype=mx.uint32)
    yield "negative offsets", replace(decode, offset=[-5, 0, -(2**31)], offset_dtype=mx.int64)
    yield "int16 offsets", replace(decode, offset=[-5, 0, 300], offset_dtype=mx.int16)
    yield "a far offset", RopeCall(offset=2**31 - 3)
    for name in ("traditional", "partial", "scaled"):
        yield f"rotating {name}", RopeCall(rotation=ROTATIONS[name])
        yield f"rotating {name} in place", RopeCall(rotation=ROTATIONS[name], donated=True)
    yield "an odd head in place", RopeCall((2, 3, 3, 47), RotarySpec(46), donated=True)
    for scale in (1.0, -0.7, 0.0):
        lazy = RotarySpec(64, freqs=ODD_FREQS, scale=scale)
        yield f"freqs with scale {scale}", RopeCall(rotation=lazy, offset=2**31 - 3)
    small = RotarySpec(6, freqs=[2.0**-9, 0.125, math.nan], traditional=True, scale=3.0)
    yield "small and NaN freqs", RopeCall(rotation=small)
    for shape in ((0, 2, 3, 64), (2, 0, 3, 64), (2, 3, 0, 64)):
        yield f"empty {shape}", RopeCall(shape)


def _rope_cache() -> Named:
    yield "plain", CacheCall()
    yield "one token with the norm", CacheCall(offset=9, index=7, length=1, normed=True)
    yield "biases", CacheCall(biased="qkv")
    yield "biases and the norm", CacheCall(biased="qk", normed=True, bias_view="every other")
    eight_bits = Pools("HND", 2, 8, k_format=(8, 64), v_format=(8, 64))
    yield "a bias of V alone, quantized", CacheCall(biased="v", pools=eight_bits)
    yield "quantized", CacheCall(pools=Pools("HND", 2, 8, k_format=(4, 32), v_format=(8, 64)))
    slots = (6, 7, 12), (1, -1, 2**31 - 1)
    for name, format in (("slots", None), ("quantized slots", (8, 32))):
        paged = CacheCall(pools=Pools("NHD", k_format=format, v_format=format), slots=slots)
        yield name, replace(paged, normed=True)
        yield f"{name} without RoPE", replace(paged, rotates=False)


CASES = {
    "rope_pool_fused": (_shapes, _strides, _slots, _rotations, _norms, _quantized),
    "append_kv": (_append_kv,),
    "rope": (_rope,),
    "accelerate": (_rope_cache,),
}
