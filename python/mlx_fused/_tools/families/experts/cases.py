"""The cases of the experts."""

from dataclasses import replace

import mlx.core as mx

from ...verify.arrays import LAYOUTS
from ...verify.case import Named
from .calls import ExpertsCall, Format, LinearCall

_ALL = "weights", "shared_logit", "residual"


def _formats() -> Named:
    yield "plain", ExpertsCall(shared=64, extras=_ALL)
    for bits, group in ((2, 32), (3, 64), (4, 32), (4, 128), (5, 128), (6, 64), (8, 64)):
        yield f"{bits} bits in groups of {group}", ExpertsCall(((bits, group),), 256, 128)
    for mode in ("mxfp4", "mxfp8", "nvfp4", "plain"):
        yield f"format {mode}", ExpertsCall((mode,), 160, 96, shared=32)
    yield "nvfp4 that ends in half a piece", ExpertsCall(("nvfp4",), 48, 80, shared=16)
    mixed: tuple[Format, ...] = (3, 32), (4, 64), (6, 32)
    yield (
        "a format for each",
        ExpertsCall(mixed, shared=40, shared_formats=("mxfp4", (8, 64), "plain")),
    )


def _sizes() -> Named:
    yield "rows of 2,880", ExpertsCall(("mxfp4",), 2880, 32, 2, 1, (1,), has_bias=True)
    yield "2,880 hidden features", ExpertsCall(((4, 64),), 64, 2880, 2, 3, (1,))
    for width, hidden in ((1, 1), (7, 33), (50, 48), (72, 40)):
        yield (
            f"unquantized, {hidden} by {width}",
            ExpertsCall(("plain",), width, hidden, shared=9, extras=_ALL),
        )
    for experts, top_k in ((1, 1), (11, 11), (300, 3)):
        yield f"{top_k} of {experts}", ExpertsCall(((4, 32),), 32, 32, experts, top_k)
    for tokens in ((), (0,), (17,), (2,) * 4):
        yield (
            f"tokens {tokens}",
            ExpertsCall(
                ((4, 32),), 32, 32, tokens=tokens, shared=64, extras=_ALL, view="outer transposed"
            ),
        )
    for view in LAYOUTS:
        formats: tuple[Format, ...] = (4, 32), "plain", (5, 32)
        yield (
            f"inputs {view}",
            ExpertsCall(
                formats,
                64,
                32,
                shared=32,
                shared_formats=("mxfp8", "nvfp4", "plain"),
                has_bias=True,
                extras=_ALL,
                view=view,
            ),
        )


def _values() -> Named:
    for activation in ("gelu_approx", "relu2", "swiglu_oai"):
        yield f"activation {activation}", ExpertsCall(activation=activation, has_bias=True, scale=4)
    yield "a limit", ExpertsCall(limit=0.5)
    for activation in ("gelu_approx", "relu2"):
        no_gate = None, (4, 64), (4, 64)
        yield f"no gate, {activation}", ExpertsCall(no_gate, activation=activation, shared=128)
    yield "no weights", ExpertsCall(extras=("residual",), has_bias=True, shared=64)
    yield "one expert for all", ExpertsCall(indices=(3,))
    for dtype, far in ((mx.int32, -(2**31)), (mx.uint32, 2**32 - 1), (mx.int64, 2**32 + 1)):
        indices = 4, 1, far, far, 0, -1 if dtype != mx.uint32 else 5
        yield (
            f"{dtype} indices out of range",
            ExpertsCall(tokens=(3,), indices=indices, index_dtype=dtype, has_bias=True),
        )
    yield "products beyond float16", ExpertsCall(scale=1000)


def _linear() -> Named:
    for bits, group in ((2, 32), (3, 64), (4, 64), (5, 128), (6, 64), (8, 32)):
        yield f"{bits} bits in groups of {group}", LinearCall((33, 1), ((bits, group),), 256)
    mixed = LinearCall((5, 64, 1, 35), ("mxfp4", (8, 32), "nvfp4", "mxfp8"), 96, biased=(1, 2))
    for view in LAYOUTS:
        yield f"four formats, {view}", replace(mixed, view=view)
    yield "nvfp4 that ends in half a piece", LinearCall((3, 4, 5), ("nvfp4",), 48)
    for width in (2880, 8192, 8256, 17_408):
        yield f"rows of {width}", LinearCall((2, 5), width=width, tokens=(1,), biased=(0,))
    for tokens in ((), (7,), (2, 3)):
        yield (
            f"tokens {tokens}",
            LinearCall((6, 3), ("mxfp4",), 32, tokens, view="outer transposed"),
        )


def _around_linear() -> Named:
    both = LinearCall((5, 35), biased=(0,), eps=1e-6, keeps_normed=True, has_residual=True)
    for view in LAYOUTS:
        yield f"a norm and a residual, {view}", replace(both, tokens=(2, 3), view=view)
    yield "a residual alone", LinearCall((9,), has_residual=True)
    yield "a norm that is not kept", LinearCall((9, 2), eps=1e-6)
    yield "a norm for many rows", replace(both, rows=(4090, 6), width=64, tokens=(1,))
    yield "two turns for each thread", replace(both, rows=(4090, 6), width=1088, tokens=(1,))
    yield "a norm of half a piece", replace(both, formats=("nvfp4",), width=48)
    for width in (2880, 8256):
        yield f"a norm of {width}", replace(both, rows=(6,), width=width)
    for name, scale in (("zeros", 0), ("less than eps", 1e-4), ("squares beyond float16", 1e4)):
        yield f"a norm of {name}", replace(both, scale=scale)


CASES = {"experts": (_formats, _sizes, _values), "linear": (_linear, _around_linear)}
