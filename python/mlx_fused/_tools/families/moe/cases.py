"""The cases of the epilogue."""

from ...verify.arrays import LAYOUTS
from ...verify.case import Named
from .calls import AddNormCall, SiluCall, SumCall


def _silu_mul() -> Named:
    yield "plain", SiluCall()
    for shape in ((), (1,), (255,), (3, 257), (2, 2880), (16_385,), (0, 8), (3, 0), (2,) * 7):
        yield f"shape {shape}", SiluCall(shape)
    for view in (*LAYOUTS, "halves", "broadcast"):
        yield f"inputs {view}", SiluCall(view=view)
    yield "odd halves", SiluCall((5, 255), "halves")
    yield "seven unmerged axes", SiluCall((2,) * 7, "transposed")
    yield (
        "extreme gates",
        SiluCall(gates=(100, -100, 0, -87, -88.5, 20, -20, 60_000, -60_000, 1e-4)),
    )


def _weighted_sum() -> Named:
    yield "plain", SumCall(width=2048)
    for width in (0, 1, 255, 257, 2880, 7168, 16_385):
        yield f"width {width}", SumCall((2,), 3, width)
    for experts in (0, 1, 9, 70):
        yield f"{experts} experts", SumCall(experts=experts)
    for tokens in ((), (0,), (2, 3), (2,) * 6):
        yield f"tokens {tokens}", SumCall(tokens, 2, 40, "outer transposed")
    for view in (*LAYOUTS, "broadcast"):
        yield f"inputs {view}", SumCall((2, 2), 5, 264, view)
    for view in ("contiguous", "transposed", "reversed"):
        yield f"float32 weights {view}", SumCall(view=view, float32_weights=True)
    yield "values near 60,000", SumCall(experts=3, near_limit=True)


def _add_rms_norm() -> Named:
    yield "plain", AddNormCall()
    for shape in ((1,), (2, 255), (2, 2880), (16_385,), (0, 8), (3, 0)):
        yield f"shape {shape}", AddNormCall(shape)
    for view in ("odd start", "half padded", "transposed", "reversed", "broadcast"):
        yield f"inputs {view}", AddNormCall((2, 3, 264), view)
    yield "float32 weights", AddNormCall(float32_weights=True)


CASES = {
    "silu_mul": (_silu_mul,),
    "weighted_sum": (_weighted_sum,),
    "add_rms_norm": (_add_rms_norm,),
}
