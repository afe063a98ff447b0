"""The use of the experts' kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx

from .... import moe
from .use import DTYPES, Comparison, Race, Use, chained

Layer = dict[str, mx.array]  # A projection's parameters.

# By the kernels' numbers for them. Any other format is affine, with its number as its bits.
_MODES = {0: ("", 0), 1: ("mxfp4", 4), 7: ("nvfp4", 4), 9: ("mxfp8", 8)}
# Scales that give weights of about a hundredth.
_FP_SCALES = {"mxfp4": 119, "nvfp4": 2, "mxfp8": 116}

# A longer row only takes more turns of the same loop, so the check cuts it by multiples of this.
_TURN = 1024

# The weights in a projection of an expert that takes longer to read than to launch.
_LARGE_EXPERT = 1 << 20

# The tokens and the layers of a race, for few tokens and for many.
_RACES = (1, 8), (16, 2)
_RACE_BYTES = 256 << 20  # Of the experts that a race takes turns with.

# On CUDA, MLX's quantized matrix product always fetches three tiles of a row, of up to 128 features
# each. On a shorter row it reads past its arrays, which can end the process, so no race has one.
SHORTEST_RACED_ROW = 3 * 128


@cache
def _activation(name: str) -> Callable[..., mx.array]:
    """Of the gate and up, compiled as mlx-lm has it. Without a gate, it gets up and a one."""
    formulas: dict[str, Callable[..., mx.array]] = {
        "silu": lambda g, u: g * mx.sigmoid(g) * u,
        "gelu_approx": lambda g, u: g / 2 * (1 + mx.tanh(0.7978846 * (g + 0.044715 * g**3))) * u,
        "relu2": lambda g, u: mx.maximum(g, 0).square() * u,
        "swiglu_oai": lambda g, u: (
            mx.minimum(g, 7) * mx.sigmoid(1.702 * mx.minimum(g, 7)) * (mx.clip(u, -7, 7) + 1)
        ),
    }
    return mx.compile(formulas[name], shapeless=True)


class Format(NamedTuple):
    mode: str  # Empty if it is not quantized.
    bits: int
    group_size: int
    has_bias: bool

    @classmethod
    def read(cls, code: int) -> "Format | None":
        rest, has_bias = divmod(code - 1, 2)
        group_size, number = divmod(rest, 16)
        mode, bits = _MODES.get(number, ("affine", number))
        return cls(mode, bits, group_size, bool(has_bias)) if code else None

    def random(self, use: Use, seed: int, *shape: int) -> Layer:
        """It draws the codes themselves, since the floats of real experts would be too large."""
        *rows, size = shape
        layer = {"bias": use.normal(seed, *rows) / 4} if self.has_bias else {}
        if not self.mode:
            return layer | {"weight": use.normal(seed, *shape) * size**-0.5}
        words, groups = (*rows, size * self.bits // 32), (*rows, size // self.group_size)
        # Without its highest exponent bit, no fp8 code is NaN.
        mask = mx.array(0xBFBFBFBF if self.mode == "mxfp8" else 0xFFFFFFFF, mx.uint32)
        key = mx.random.key(seed)
        high, low = mx.random.randint(0, 1 << 16, (2, *words), mx.uint32, key=key)
        layer["weight"] = (high << 16 | low) & mask
        if self.mode != "affine":
            scales = _FP_SCALES[self.mode] + mx.random.randint(0, 3, groups, key=key)
            return layer | {"scales": scales.astype(mx.uint8)}
        spread = (3 + use.normal(seed, *groups) / 2) * size**-0.5
        return layer | {"scales": spread / (2**self.bits - 1), "biases": spread / -2}

    def exact(self, layer: Layer, x: mx.array, indices: mx.array | None) -> mx.array:
        """In float32, by elementary ops. `x` is ``[..., 1, size]``."""
        weight = layer["weight"]
        if self.mode:
            scales, biases = layer["scales"], layer.get("biases")
            if biases is not None:
                scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
            weight = mx.dequantize(weight, scales, biases, dtype=mx.float32, **self._options())
        weight = weight.astype(mx.float32).swapaxes(-1, -2)
        y = x @ weight if indices is None else mx.gather_mm(x, weight, rhs_indices=indices)
        return self._biased(y, layer, indices)

    def stock(self, layer: Layer, x: mx.array, indices: mx.array | None, **order: Any) -> mx.array:
        """As mlx-lm's layers do it. Without indices, MLX makes these plain products."""
        if self.mode:
            options: Any = self._options() | order | {"biases": layer.get("biases")}
            y = mx.gather_qmm(x, layer["weight"], layer["scales"], rhs_indices=indices, **options)
        else:
            y = mx.gather_mm(x, layer["weight"].swapaxes(-1, -2), rhs_indices=indices, **order)
        return self._biased(y, layer, indices)

    def _options(self) -> dict[str, Any]:
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    def _biased(self, y: mx.array, layer: Layer, indices: mx.array | None) -> mx.array:
        if not self.has_bias:
            return y
        return y + (layer["bias"] if indices is None else layer["bias"][indices][..., None, :])


Product = Callable[..., mx.array]  # Format.exact or Format.stock.


@dataclass(frozen=True)
class Experts(Use):
    kernel = "experts"
    has_many_tokens: bool  # Stock then reads the shared expert once for all of them.
    width: int
    top_k: int
    hidden: tuple[int, int]  # Of a routed expert, and of the shared one.
    activation: Any
    extras: tuple[str, ...]  # The optional arrays that it has for each token.
    formats: tuple[Format | None, ...]  # Of gate, up and down, and then of the shared ones.

    @classmethod
    def read(cls, *numbers: int) -> Use:
        dtype, many, width, top_k, routed, shared, kind, *rest = numbers
        activation = ("silu", "gelu_approx", "relu2", "swiglu_oai")[kind]
        names = "weights", "shared_logit", "residual"
        extras = tuple(name for name, has in zip(names, rest, strict=False) if has)
        formats = tuple(map(Format.read, rest[len(names) :]))
        return cls(
            DTYPES[dtype], bool(many), width, top_k, (routed, shared), activation, extras, formats
        )

    def as_timed(self) -> Use:
        """A layer that is left out must not come back without its shared expert or its residual."""
        return replace(self, hidden=(self.hidden[0], 0), extras=(), formats=self.formats[:3])

    def variants(self) -> list[Use]:
        return [replace(self, has_many_tokens=many) for many in (False, True)]

    def loses_on_cuda(self) -> bool:
        """Ours reads an expert for each token that chose it, which unquantized costs too much."""
        is_quantized = any(one and one.mode for one in self.formats[:3])
        is_large = self.width * self.hidden[0] >= _LARGE_EXPERT
        return self.has_many_tokens and is_large and not is_quantized

    def layers(self, count: int) -> list[Any]:
        layers = []
        for number, format in enumerate(self.formats):
            is_shared, which = divmod(number, 3)
            shape = (self.hidden[is_shared], self.width)[:: -1 if which == 2 else 1]
            experts = () if is_shared else (count,)
            layers.append(format and format.random(self, number, *experts, *shape))
        return layers

    def token_arrays(self, tokens: int) -> dict[str, Any]:
        sizes = {"weights": self.top_k, "shared_logit": 1, "residual": self.width}
        # As views, since a tiny array that no kernel has just written is slow to read on CUDA.
        values = self.normal(7, 1, tokens, max(sizes.values())) / 8
        return {name: values[..., : sizes[name]] for name in self.extras}

    def ours(self, x: mx.array, indices: mx.array, layers: Any, extras: Any) -> mx.array:
        options = {"weights": None, "shared": layers[3:] if self.hidden[1] else None} | extras
        gate, up, down = layers[:3]
        return moe.experts(
            x, indices, gate=gate, up=up, down=down, activation=self.activation, **options
        )

    def stock(
        self,
        product: Product,
        x: mx.array,
        indices: mx.array,
        layers: Any,
        extras: Any,
        sorts: bool = False,
    ) -> mx.array:
        """With `sorts`, it takes the tokens' choices in the order of the experts."""

        def expert(first: int, rows: mx.array, chosen: mx.array | None) -> mx.array:
            def project(which: int, inputs: mx.array) -> mx.array:
                format: Any = self.formats[first + which]
                return product(format, layers[first + which], inputs, chosen)

            up = project(1, rows)
            factors = (project(0, rows), up) if layers[first] else (up, mx.array(1, up.dtype))
            return project(2, _activation(self.activation)(*factors))

        if sorts:
            order = mx.argsort(flat := indices.flatten())
            product = partial(product, sorted_indices=True)
            y = expert(0, x.reshape(-1, 1, self.width)[order // self.top_k], flat[order])
            y = y[mx.argsort(order)].reshape(*indices.shape, -1)
        else:
            y = expert(0, x[..., None, None, :], indices).squeeze(-2)
        y = (y * extras["weights"][..., None] if "weights" in extras else y).sum(-2)
        if self.hidden[1]:
            shared = expert(3, x, None)
            y += shared * mx.sigmoid(extras["shared_logit"]) if "shared_logit" in extras else shared
        return y + extras["residual"] if "residual" in extras else y

    def comparisons(self) -> Iterator[Comparison]:
        def cut(size: int) -> int:
            return min(size, _TURN + size % _TURN)

        use = replace(
            self, width=cut(self.width), hidden=(cut(self.hidden[0]), cut(self.hidden[1]))
        )
        x, layers, extras = use.normal(8, 1, 2, use.width), use.layers(3), use.token_arrays(2)
        indices = (mx.arange(2 * self.top_k, dtype=mx.uint32) % 3).reshape(1, 2, -1)
        exact = use.stock(Format.exact, x.astype(mx.float32), indices, layers, extras)
        yield Comparison([use.ours(x, indices, layers, extras)], [exact])

    def race(self) -> Race:
        width, routed, shared = (
            n and max(n, SHORTEST_RACED_ROW) for n in (self.width, *self.hidden)
        )
        return replace(self, width=width, hidden=(routed, shared))._race()

    def _race(self) -> Race:
        tokens, depth = _RACES[self.has_many_tokens]
        bits = sum(one.bits or 8 * self.dtype.size for one in self.formats[:3] if one)
        fitting = 8 * _RACE_BYTES // (bits * self.width * self.hidden[0])
        count = max(min(fitting, pairs := depth * tokens * self.top_k), 1)
        x, layers = self.normal(8, 1, tokens, self.width), self.layers(count)
        extras = self.token_arrays(tokens)
        indices = list((mx.arange(pairs, dtype=mx.uint32) % count).reshape(depth, 1, tokens, -1))
        for arrays in (*layers, (x, extras, indices)):  # One at a time, to keep the peak low.
            mx.eval(arrays)
        return Race(
            f"{tokens} x {self.top_k} experts of {self.hidden[0]} by {self.width}",
            depth,
            chained(lambda y, i: self.ours(y, indices[i], layers, extras), x, depth),
            chained(lambda y, i: self.stock(Format.stock, y, indices[i], layers, extras), x, depth),
        )
