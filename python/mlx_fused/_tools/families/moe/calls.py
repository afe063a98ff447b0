"""One checked call of each op of the epilogue. Calling an instance with a dtype runs it."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from .... import _ops, moe
from ...verify.arrays import (
    bits_of,
    check_bits,
    check_close,
    decode,
    encode,
    place,
    place_together,
    to_mlx,
)
from ...verify.oracle import rms_norm
from . import oracle

NORM_EPS = 1e-5

FLOAT32_EPSILON = 2.0**-23


@dataclass(frozen=True)
class SiluCall:
    shape: tuple[int, ...] = (3, 2, 72)
    view: str = "contiguous"  # One of LAYOUTS, "broadcast", or "halves" of one projection.
    gates: tuple[float, ...] = ()  # Values to use instead of random ones.

    def __call__(self, dtype: mx.Dtype) -> None:
        rng = np.random.default_rng(4)
        gates = (
            np.resize(self.gates, self.shape) if self.gates else 4 * rng.standard_normal(self.shape)
        )
        bits = [encode(gates, dtype), encode(rng.uniform(-1, 1, self.shape), dtype)]
        if self.view == "halves":
            *outer, n = self.shape
            halves = [lambda x: x[..., :n], lambda x: x[..., n:]]
            gate, up = place_together(bits, dtype, (*outer, 2 * n), halves)
        else:
            gate, up = (place(x, dtype, self.view) for x in bits)

        product = moe.silu_mul(gate.array, up.array)
        exact = oracle.silu_mul(decode(gate.expected, dtype), decode(up.expected, dtype))
        # Below a gate of -88 the sigmoid is under float32's normal range, and is taken as zero.
        check_close("the product", bits_of(product), dtype, exact, 1e-6 * np.abs(exact) + 1e-36)
        again = moe.silu_mul(to_mlx(gate.expected, dtype), to_mlx(up.expected, dtype))
        check_bits("the product of contiguous copies", bits_of(again), bits_of(product))
        gate.check("gate", [product])
        up.check("up", [product])


@dataclass(frozen=True)
class SumCall:
    """weighted_sum with and without a residual, and weighted_sum_rms_norm."""

    tokens: tuple[int, ...] = (3,)
    experts: int = 8
    width: int = 256
    view: str = "contiguous"
    float32_weights: bool = False
    near_limit: bool = False  # Values near the largest of float16, whose partial sums pass it.

    def __call__(self, dtype: mx.Dtype) -> None:
        rng = np.random.default_rng(5)
        weight_dtype = mx.float32 if self.float32_weights else dtype
        values = {
            "experts": rng.standard_normal((*self.tokens, self.experts, self.width)),
            "weights": rng.uniform(-1, 1, (*self.tokens, self.experts)),
            "residual": rng.standard_normal((*self.tokens, self.width)),
            "norm_weight": rng.uniform(-2, 2, self.width),
        }
        if self.near_limit:
            values["experts"] = 60_000 + 100 * values["experts"]
            values["weights"] = np.resize([1, 1, -1], values["weights"].shape)
        dtypes = dict(zip(values, (dtype, weight_dtype, dtype, weight_dtype), strict=True))
        placed = {n: place(encode(x, dtypes[n]), dtypes[n], self.view) for n, x in values.items()}
        experts, weights, residual, gain = (one.array for one in placed.values())
        exact_inputs = [decode(one.expected, dtypes[name]) for name, one in placed.items()]

        outputs = [
            moe.weighted_sum(experts, weights),
            moe.weighted_sum(experts, weights, residual),
            *moe.weighted_sum_rms_norm(experts, weights, residual, gain, NORM_EPS),
        ]
        alone, added, fused, normed = map(bits_of, outputs)
        for name, got, share in (("the sum", alone, 0), ("the sum with a residual", added, 1)):
            exact, terms = oracle.weighted_sum(
                exact_inputs[0], exact_inputs[1], share * exact_inputs[2]
            )
            check_close(name, got, dtype, exact, self.experts * FLOAT32_EPSILON * terms)
        check_bits("the new residual", fused, added)
        exact = rms_norm(decode(fused, dtype), exact_inputs[3], NORM_EPS)
        check_close("the norm", normed, dtype, exact, 2e-6 * np.abs(exact))

        a, b, c, d = (to_mlx(one.expected, dtypes[name]) for name, one in placed.items())
        again = moe.weighted_sum_rms_norm(a, b, c, d, NORM_EPS)[1]
        check_bits("the norm of contiguous copies", bits_of(again), normed)
        for name, one in placed.items():
            one.check(name, outputs)


@dataclass(frozen=True)
class AddNormCall:
    shape: tuple[int, ...] = (3, 2048)
    view: str = "contiguous"
    float32_weights: bool = False

    def __call__(self, dtype: mx.Dtype) -> None:
        rng = np.random.default_rng(6)
        dtypes = dtype, dtype, mx.float32 if self.float32_weights else dtype
        shapes = self.shape, self.shape, self.shape[-1:]
        placed = [
            place(encode(rng.standard_normal(shape), own), own, self.view)
            for shape, own in zip(shapes, dtypes, strict=True)
        ]
        x, residual, gain = (decode(p.expected, own) for p, own in zip(placed, dtypes, strict=True))
        outputs = _ops.add_rms_norm(placed[0].array, placed[1].array, placed[2].array, NORM_EPS)
        total, normed = map(bits_of, outputs)
        check_close("the sum", total, dtype, x + residual, FLOAT32_EPSILON * np.abs(x + residual))
        exact = rms_norm(decode(total, dtype), gain, NORM_EPS)
        check_close("the norm", normed, dtype, exact, 2e-6 * np.abs(exact))
        for name, one in zip(("x", "residual", "weight"), placed, strict=True):
            one.check(name, outputs)
