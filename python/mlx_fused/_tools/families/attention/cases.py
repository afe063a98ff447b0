"""The cases of paged_attention."""

from dataclasses import replace

import mlx.core as mx

from ...verify.arrays import LAYOUTS
from ...verify.case import Named
from ...verify.pools import FORMATS
from .calls import AttentionCall as Call
from .recent import recent_pools

# A sequence that is split, a verification, a prompt, and a decoding step.
MIXED = Call((300, 40, 90, 3), (1, 3, 21, 1), heads=(2, 1))

# Enough keys for several spans.
LONG = Call((900, 2), heads=(2, 1))


def _batches() -> Named:
    yield "plain", Call(heads=(8, 2), size=128)
    yield "mixed", MIXED
    small = Call(heads=(1, 1), size=32)
    yield "around a block and a step", replace(small, lengths=(1, 15, 16, 17, 63, 64, 65))
    # The spans of small heads are twice as long.
    for call in (small, larger := replace(small, size=72)):
        for name, lengths in (
            ("around a span", (255, 256, 257, 385)),
            ("where spans grow", (1024, 1025, 1537, 4096, 4097)),
        ):
            yield f"{name}, size {call.size}", replace(call, lengths=lengths)
    yield "around a span of two queries", replace(larger, lengths=(256, 257), queries=(2, 2))
    yield (
        "around the fewest queries of a prompt",
        replace(small, lengths=(80, 80), queries=(16, 17)),
    )
    yield "verification, split", replace(LONG, lengths=(1100, 600), queries=(4, 2))
    # One threadgroup merges both queries in turn, and needs more than one SIMD group for each.
    yield "more queries than the mean, split", replace(larger, lengths=(8300, 5), queries=(2, 0))
    yield "one long among short", replace(small, lengths=(3, 2500, 1, 70))
    yield "a whole prompt", Call((150,), (150,), heads=(2, 1))
    yield "short prompts", replace(small, lengths=(17, 30, 18, 9), queries=(17, 19, 18, 1))
    yield (
        "a prompt in the launch for decoding",
        replace(small, lengths=(9, 300, 600, 1, 4), queries=(1, 17, 1, 1, 0), width=700),
    )
    yield "not causal", replace(MIXED, causal=False)
    yield "left padding", replace(MIXED, starts=(33, 38, 75, -4))
    yield "left padding, not causal", replace(MIXED, starts=(1, 40, 64, 2), causal=False)
    yield "a wide table", replace(MIXED, width=700)


def _empty() -> Named:
    yield "a length of zero", Call((0, 20, 0))
    yield "sequences with no query", Call((30, 20, 9, 9), (0, 2, 0, 0))
    yield "more queries than keys", Call((2, 5), (4, 20), sinks=0)
    yield "a start past the end", Call((10, 20), starts=(10, 50))
    yield "a few rows of no sequence", Call((20,), (1,), padding=(2, 3), sinks=0)
    yield "many rows of no sequence", replace(MIXED, padding=(18, 40), sinks=0)
    yield "no token", Call((5,), (0,))
    yield "no sequence", Call(())
    yield "rows but no sequence", Call((), (), padding=(0, 3))
    yield "an empty pool", Call((0, 0), width=2)
    yield "an empty quantized pool", Call((0, 0), width=2, k_format=(4, 32), v_format=(8, 32))
    yield "a table of width zero", Call((4, 9), width=0)


def _scores() -> Named:
    for name, call in (("split", LONG), ("mixed", MIXED)):
        yield f"scores below -60,000, {name}", replace(call, boost=(-70_000, None))
        yield f"scores above 60,000, {name}", replace(call, boost=(70_000, None))
        yield f"one score far above, {name}", replace(call, boost=(500, -2))
        yield f"soft cap, {name}", replace(call, softcap=1.5)
        yield f"sinks, {name}", replace(call, sinks=4)
    yield "a score that rises late", replace(MIXED, lengths=(300, 140, 190, 131), boost=(9, 130))
    yield "a high sink", replace(LONG, sinks=200, float32_sinks=True)
    yield "sinks and a window", replace(MIXED, sinks=1, window=20)
    yield "soft cap and a window", replace(MIXED, softcap=0.5, window=7)
    yield "a high soft cap", replace(MIXED, softcap=5e3)
    for scale in (0.0, -0.1):
        yield f"scale {scale}", replace(MIXED, scale=scale)
    for window in (1, 15, 16, 17, 64, 280, 2**40):
        yield f"window {window}", replace(MIXED, window=window)
    yield "a window in a long prompt", Call((200,), (140,), heads=(1, 1), window=9)


def _shapes() -> Named:
    for group in (1, 3, 5, 7, 16, 32, 71, 128):
        heads = (group, 1) if group > 7 else (2 * group, 2)
        yield f"{group} heads to a KV head", Call((270, 9), (1, 2), heads, 32)
    yield "7 heads to a KV head, in a prompt", Call((40,), (19,), (7, 1), 32)
    yield "11 KV heads", Call((270, 30), (1, 17), (22, 11), 32, sinks=0)
    sizes = Call((260, 30), (1, 17), heads=(2, 1))
    for size in (1, 2, 46, 72, 80, 96, 128, 256, 512, 576):
        yield f"head size {size}", replace(sizes, size=size)
    for size, v_size in ((192, 128), (64, 130), (40, 575)):
        yield f"head sizes {size} and {v_size}", replace(sizes, size=size, v_size=v_size)
    yield "MLA", Call((270, 9), heads=(16, 1), size=576, v_size=512, mla=True)


def _latent() -> Named:
    mla = Call((330, 9), heads=(20, 1), size=64, v_size=512, qv=True)
    yield "qv", mla
    yield "qv, verification", replace(mla, lengths=(530, 9), queries=(2, 4), heads=(5, 1))
    yield "qv, where spans grow", replace(mla, lengths=(2048, 2113), heads=(1, 1))
    for bits in (4, 8):
        yield (
            f"qv, {bits} bits",
            replace(mla, heads=(3, 1), k_format=(bits, 64), v_format=(bits, 64)),
        )
    small = Call((270, 30), (1, 17), heads=(4, 2), size=32, v_size=64, qv=True)
    for size, v_size in ((64, 256), (3, 46), (576, 576)):
        yield f"qv, head sizes {size} and {v_size}", replace(small, size=size, v_size=v_size)
    yield "qv, only V quantized", replace(small, v_format=(4, 32))
    yield "qv, only K quantized", replace(small, k_format=(8, 32))
    yield "qv, with every option", replace(small, window=20, sinks=1, softcap=2.0, starts=(3, 1))
    yield "qv, blocks outside the pool", replace(small, bad_blocks={(0, 3): -1, (1, 0): 999})
    yield "qv, every other", replace(small, view="every other", layout="HND")


def _pools() -> Named:
    yield "flat", replace(MIXED, layout="flat")
    yield "HND", replace(MIXED, layout="HND", heads=(2, 2))
    for layout in ("NHD", "HND"):
        yield f"dense {layout}", Call(layout=layout, block_size=140, dense=True, starts=(9, 0, 70))
    for block_size in (1, 3, 8, 24, 256, 1056):
        yield f"blocks of {block_size}", replace(MIXED, block_size=block_size)
    yield "one block of 100,000", Call((70,), heads=(1, 1), size=2, block_size=100_000, dense=True)
    for view in LAYOUTS:
        yield f"inputs {view}", Call((20, 70), (17, 1), view=view, sinks=0, starts=(1, 2))
    for dtype in (mx.uint32, mx.int64):
        yield f"indices {dtype}", replace(MIXED, index_dtype=dtype, starts=(3, 0, 1, 0))


def _quantized() -> Named:
    call = Call((270, 30), (1, 17), heads=(2, 1), size=128)
    for format in FORMATS:
        yield f"format {format}", replace(call, k_format=format, v_format=format)
    yield "K in 8 bits, V in 4", replace(call, k_format=(8, 32), v_format=(4, 64))
    yield "only K quantized", replace(call, k_format=(4, 64), v_size=72)
    narrow = replace(call, size=128, v_size=64, k_format=(8, 64), v_format=(8, 64))
    yield "V that would also fit 4 bits and the head size of K", narrow
    yield "only V quantized", replace(call, size=192, v_size=128, v_format=(8, 64))
    for size in (32, 96, 256, 576):
        yield (
            f"quantized, size {size}",
            replace(call, size=size, k_format=(4, 32), v_format=(8, 32)),
        )
    both = Call(k_format=(8, 32), v_format=(4, 32), layout="HND", window=30, softcap=3.0)
    for view in ("every other", "transposed", "reversed"):
        yield f"quantized, {view}", replace(both, view=view)
    # A lone query of one or two heads has a kernel of its own.
    decoding = Call((330, 5, 0), heads=(2, 2), k_format=(4, 32), v_format=(4, 32), sinks=1)
    for size in (64, 128, 160):
        yield f"quantized decoding, size {size}", replace(decoding, size=size)
    yield "quantized decoding, a late high score", replace(decoding, k_format=(8, 32), scale=3.0)
    yield "quantized decoding, 5 heads", replace(decoding, heads=(5, 1), size=128)
    beside = replace(decoding, heads=(2, 1), queries=(1, 3, 1), padding=(1, 2))
    yield "quantized decoding beside verifying", beside
    yield "quantized, blocks outside", replace(beside, bad_blocks={(0, 0): -1, (0, 9): 999})


def _wrong_indices() -> Named:
    bad = {(0, 0): -1, (0, 17): 999, (1, 1): 2**31 - 1, (2, 5): -7, (3, 0): 2**32 + 2}
    yield "blocks outside the pool", replace(MIXED, bad_blocks=bad, index_dtype=mx.int64)
    yield "lengths past the table", replace(MIXED, width=3)
    yield "lengths past the table, and a window", replace(MIXED, width=5, window=30)
    yield "negative lengths", replace(MIXED, lengths=(-1, 40, -(2**31), 3))


CASES = {
    "paged_attention": (
        _batches,
        _empty,
        _scores,
        _shapes,
        _latent,
        _pools,
        _quantized,
        _wrong_indices,
        recent_pools,
    )
}
