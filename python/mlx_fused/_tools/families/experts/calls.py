"""One checked call of the experts, or of linear. Calling an instance with a dtype runs it."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from .... import moe
from ...._extension import ext
from ...verify.arrays import Inputs, bits_of, check_bits, check_close, encode
from ...verify.oracle import Floats, Ints, rms_norm, sigmoid
from . import oracle

# "plain", a mode of mx.quantize other than the affine one, or that one's bits and group size.
Format = str | tuple[int, int]

_ERROR = 4 * 2.0**-23


def _projection(
    inputs: Inputs,
    name: str,
    shape: tuple[int, ...],
    format: Format,
    has_bias: bool,
    dtype: mx.Dtype,
) -> tuple[dict[str, mx.array], oracle.Linear]:
    """Random codes and scales, for weights that keep a row's length."""
    rng = np.random.default_rng([*name.encode(), *shape])
    *rows, size = shape
    layer: dict[str, mx.array] = {}

    def add(part: str, values: Floats) -> Floats:
        layer[part], exact = inputs.add(f"{name}'s {part}", values, dtype)
        return exact

    bias = add("bias", rng.standard_normal(rows)) if has_bias else np.zeros(rows)
    if format == "plain":
        weight = add("weight", rng.standard_normal(shape) * size**-0.5)
        return layer, oracle.Linear(weight, bias, np.abs(weight))
    known = {"mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}
    bits, group = known[format] if isinstance(format, str) else format
    codes, groups = rng.integers(0, 2**bits, shape), (*rows, size // group)
    if isinstance(format, str):
        codes[codes % 128 == 127] = 0  # That fp8 code is NaN.
        values = oracle.fp4(codes) if bits == 4 else oracle.fp8(codes)
        power = round(np.log2(values.std() * size**0.5))
        stored = (
            rng.integers(1, 24, groups)
            if group == 16
            else 127 - power + rng.integers(-1, 2, groups)
        )
        layer["scales"] = inputs.bits(f"{name}'s scales", stored.astype(np.uint8), mx.uint8)
        scales = oracle.fp8(stored) if group == 16 else 2.0 ** (stored - 127)
        weight = values * scales.repeat(group, -1)
        terms = np.abs(weight)
    else:
        spread = rng.uniform(2, 4, groups) * rng.choice([-1, 1], groups) * size**-0.5
        scaled = codes * add("scales", spread / (2**bits - 1)).repeat(group, -1)
        offsets = add("biases", spread / -2).repeat(group, -1)
        weight, terms = scaled + offsets, np.abs(scaled) + np.abs(offsets)
    layer["weight"] = inputs.bits(f"{name}'s weight", oracle.pack(codes, bits), mx.uint32)
    return layer, oracle.Linear(weight, bias, terms)


@dataclass(frozen=True)
class ExpertsCall:
    formats: tuple[Format | None, ...] = ((4, 64),)  # Taken in turn by gate, up and down.
    width: int = 128
    hidden: int = 64
    experts: int = 4
    top_k: int = 2
    tokens: tuple[int, ...] = (2,)
    shared: int = 0  # Its hidden size.
    shared_formats: tuple[Format | None, ...] = ()
    has_bias: bool = False
    extras: tuple[str, ...] = ("weights",)  # Of "weights", "shared_logit" and "residual".
    activation: Any = "silu"
    limit: float | None = None
    indices: tuple[int, ...] = ()  # Values to use instead of random ones.
    index_dtype: mx.Dtype = mx.uint32
    view: str = "contiguous"
    scale: float = 1  # Of x. The weights are divided by its square.

    def _expert(self, inputs: Inputs, dtype: mx.Dtype, is_shared: bool) -> tuple[Any, Any]:
        formats = (self.shared_formats if is_shared else ()) or self.formats
        hidden, lead = (self.shared, ()) if is_shared else (self.hidden, (self.experts,))
        shapes = (hidden, self.width), (hidden, self.width), (self.width, hidden)
        pairs: list[tuple[Any, Any]] = []
        for name, shape, format in zip(("gate", "up", "down"), shapes, formats * 3, strict=False):
            own = f"shared {name}" if is_shared else name
            pairs.append(
                _projection(inputs, own, (*lead, *shape), format, self.has_bias, dtype)
                if format
                else (None, None)
            )
        return [layer for layer, _ in pairs], [exact for _, exact in pairs]

    def _exact(self, x: dict[str, Floats], indices: Ints, routed: Any, shared: Any) -> Any:
        """The result, and the scale of its error."""
        both = np.zeros((2, *x["x"].shape))
        for token in np.ndindex(self.tokens):
            weights = x["weights"][token] if "weights" in x else np.ones(self.top_k)
            chosen = [
                ([one and one.expert(index) for one in routed], weight)
                for index, weight in zip(indices[token], weights, strict=True)
                if 0 <= index < self.experts
            ]
            share = sigmoid(x["shared_logit"][token])[0] if "shared_logit" in x else 1
            for (gate, up, down), weight in chosen + [(shared, share)] * bool(shared):
                y, terms = oracle.expert(x["x"][token], gate, up, down, self.activation, self.limit)
                both[(slice(None), *token)] += [weight * y, abs(weight) * terms]
        return both[0] + x.get("residual", 0), both[1] + np.abs(x.get("residual", 0))

    def __call__(self, dtype: mx.Dtype) -> None:
        rng, inputs = np.random.default_rng(8), Inputs(self.view)
        sizes = {"x": self.width, "weights": self.top_k, "shared_logit": 1, "residual": self.width}
        arrays: dict[str, Any] = {"weights": None}
        exact_arrays = {}
        for name in ("x", *self.extras):
            values = rng.standard_normal((*self.tokens, sizes[name]))
            values *= {"x": self.scale, "weights": self.scale**-2}.get(name, 1)
            own = mx.float32 if name == "weights" and self.index_dtype == mx.uint32 else dtype
            arrays[name], exact_arrays[name] = inputs.add(name, values, own)
        shape = *self.tokens, self.top_k
        indices = (
            np.resize(self.indices, shape) if self.indices else rng.integers(0, self.experts, shape)
        )
        arrays["indices"] = inputs.bits(
            "indices", encode(indices, self.index_dtype), self.index_dtype
        )
        (gate, up, down), routed = self._expert(inputs, dtype, False)
        shared, exact_shared = self._expert(inputs, dtype, True) if self.shared else (None, None)
        options: dict[str, Any] = {"gate": gate, "up": up, "down": down, "shared": shared}
        options |= {"activation": self.activation, "limit": self.limit}

        out = moe.experts(**arrays, **options)
        exact, terms = self._exact(exact_arrays, indices, routed, exact_shared)
        check_close("the result", bits_of(out), dtype, exact, _ERROR * terms)
        if out.size and self.tokens:
            last = {name: x if x is None else mx.contiguous(x[-1]) for name, x in arrays.items()}
            alone = moe.experts(**last, **options)  # type: ignore[arg-type]
            check_bits("the result of a token alone", bits_of(alone), bits_of(out)[-1])
        inputs.check([out])


@dataclass(frozen=True)
class LinearCall:
    """The private op behind accelerate's rule of that name."""

    rows: tuple[int, ...] = (8,)  # Of each projection.
    formats: tuple[Format, ...] = ((4, 64),)  # Taken in turn.
    width: int = 128
    tokens: tuple[int, ...] = (2,)
    biased: tuple[int, ...] = ()  # The projections that have a bias.
    view: str = "contiguous"
    eps: float | None = None  # Of the norm, if there is one.
    keeps_normed: bool = False
    has_residual: bool = False
    scale: float = 1  # Of x.

    def __call__(self, dtype: mx.Dtype) -> None:
        rng, inputs = np.random.default_rng(9), Inputs(self.view)
        values = self.scale * rng.standard_normal((*self.tokens, self.width))
        x, exact_x = inputs.add("x", values, dtype)
        pairs = [
            _projection(inputs, f"matrix {i}", (rows, self.width), format, i in self.biased, dtype)
            for i, (rows, format) in enumerate(zip(self.rows, self.formats * 4, strict=False))
        ]
        weight = residual = None
        added = [np.zeros(rows) for rows in self.rows]
        if self.eps is not None:
            weight, exact_weight = inputs.add("norm_weight", rng.standard_normal(self.width), dtype)
            exact_x = rms_norm(exact_x, exact_weight, self.eps)
        if self.has_residual:
            values = rng.standard_normal((*self.tokens, self.rows[0]))
            residual, added[0] = inputs.add("residual", values, dtype)

        layers = [layer for layer, _ in pairs]
        outputs = ext.linear(x, layers, residual, weight, self.eps or 0, self.keeps_normed)
        for i, (_, exact) in enumerate(pairs):
            terms = np.abs(exact_x) @ exact.terms.T + np.abs(exact.bias) + np.abs(added[i])
            expected = exact_x @ exact.weight.T + exact.bias + added[i]
            check_close(f"result {i}", bits_of(outputs[i]), dtype, expected, _ERROR * terms)
        if self.keeps_normed:
            check_close("the norm", bits_of(outputs[-1]), dtype, exact_x, _ERROR * np.abs(exact_x))
        inputs.check(outputs)
