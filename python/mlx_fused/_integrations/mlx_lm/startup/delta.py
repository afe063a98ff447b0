"""The use of the gated delta kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ...._ops import gated_delta_step
from .use import DTYPES, Comparison, Race, Use, chained

_EPS, _LOWER_BOUND = 1e-6, -5.0
_LAYERS = 8

# More than threadgroup memory holds at once, with heads of the usual size.
_TOKENS = 9


def _silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


def _unit(x: mx.array) -> mx.array:
    return x * mx.rsqrt(x.square().sum(-1, True) + _EPS)


def _spare(x: mx.array) -> mx.array:
    """A copy that no kernel holds, so that its last user can take its buffer over."""
    mx.eval(copy := x + 0)
    mx.synchronize()
    return copy


def _recurrence(
    q: mx.array, k: mx.array, v: mx.array, decay: mx.array, beta: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    q, k = (mx.repeat(x, v.shape[2] // x.shape[2], 2)[..., None, :] for x in (q, k))
    decay, results = decay.reshape(*beta.shape, 1, -1), []
    for t in range(v.shape[1]):
        state = state * decay[:, t]
        error = v[:, t] - (state * k[:, t]).sum(-1)
        state = state + (error * beta[:, t, :, None])[..., None] * k[:, t]
        results.append((state * q[:, t]).sum(-1))
    return mx.stack(results, axis=1), state


@dataclass(frozen=True)
class GatedDelta(Use):
    kernel = "gated_delta"
    counts: tuple[int, int]  # The heads of the keys, and of the values.
    sizes: tuple[int, int]  # Of one such head.
    taps: int
    has_three_arrays: bool
    has_feature_gates: bool
    has_lower_bound: bool
    has_sigmoid_gate: bool

    @classmethod
    def read(cls, *numbers: int) -> Use:
        dtype, key_heads, heads, key_size, size, taps, *flags = numbers
        return cls(DTYPES[dtype], (key_heads, heads), (key_size, size), taps, *map(bool, flags))

    def _split(self, x: mx.array, axis: int = -1) -> list[mx.array]:
        keys = self.counts[0] * self.sizes[0]
        return list(mx.split(x, [keys, 2 * keys], axis))

    def inputs(self, batch: int, tokens: int) -> dict[str, Any]:
        (key_heads, heads), (key_size, size) = self.counts, self.sizes
        channels = 2 * key_heads * key_size + heads * size
        gates = (heads, key_size) if self.has_feature_gates else (heads,)
        shapes = {
            "qkv": (batch, tokens, channels),
            "a": (batch, tokens, *gates),
            "b": (batch, tokens, heads),
            "z": (batch, tokens, heads, size),
            "conv_state": (batch, self.taps - 1, channels),
            "state": (batch, heads, size, key_size),
            "conv_weight": (channels, self.taps, 1),
            "A_log": (heads, 1)[: len(gates)],
            "dt_bias": gates,
            "norm_weight": (size,),
        }
        x = {name: self.normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}
        return x | {"state": x["state"].astype(mx.float32), "A_log": x["A_log"] - 2}

    def for_ours(self, x: dict[str, Any]) -> dict[str, Any]:
        axes = {"qkv": -1, "conv_state": -1, "conv_weight": 0} if self.has_three_arrays else {}
        return (
            x
            | {name: self._split(x[name], axis) for name, axis in axes.items()}
            | {
                "key_heads": self.counts[0],
                "gate": "sigmoid" if self.has_sigmoid_gate else "silu",
                "lower_bound": _LOWER_BOUND if self.has_lower_bound else None,
            }
        )

    def heads(self, convolved: mx.array) -> Iterator[mx.array]:
        sizes = self.sizes[0], *self.sizes
        return (
            mx.unflatten(x, -1, (-1, n)) for x, n in zip(self._split(convolved), sizes, strict=True)
        )

    def written_out(self, x: dict[str, Any], recurrence: Any = _recurrence) -> list[mx.array]:
        """The op's results from MLX's elementary ops, in float32."""
        x, dtype = {name: one.astype(mx.float32) for name, one in x.items()}, x["qkv"].dtype
        tokens, both = x["qkv"].shape[1], mx.concatenate([x["conv_state"], x["qkv"]], axis=1)
        terms = [both[:, i : i + tokens] * x["conv_weight"][:, i, 0] for i in range(self.taps)]
        q, k, v = self.heads(_silu(sum(terms[1:], terms[0])))
        rate, step = mx.exp(x["A_log"]), x["a"] + x["dt_bias"]
        bounded, free = _LOWER_BOUND * mx.sigmoid(rate * step), -rate * mx.logaddexp(step, 0)
        decay, beta = mx.exp(bounded if self.has_lower_bound else free), mx.sigmoid(x["b"])
        y, state = recurrence(
            _unit(q) * self.sizes[0] ** -0.5, _unit(k), v, decay, beta, x["state"]
        )
        y = y * mx.rsqrt(y.square().mean(-1, True) + _EPS) * x["norm_weight"]
        y = y * (mx.sigmoid if self.has_sigmoid_gate else _silu)(x["z"])
        return [y.astype(dtype), both[:, tokens:].astype(dtype), state]

    def comparisons(self) -> Iterator[Comparison]:
        """More heads are only more threadgroups."""
        use = replace(self, counts=(2, 2 * self.counts[1] // self.counts[0]))
        for tokens in (1, _TOKENS):
            x = use.inputs(2, tokens)
            own = use.for_ours(x)
            own["state"] = _spare(x["state"]) if tokens == 1 else x["state"]
            out, window, state = gated_delta_step(**own)
            del own
            window = mx.concatenate(list(window), -1) if self.has_three_arrays else window
            exact = use.written_out(x | {"qkv": x["qkv"].astype(mx.float32)})
            yield Comparison(
                [x for x in (out, window, state) if x.size], [x for x in exact if x.size]
            )

    def race(self) -> Race:
        import mlx.nn as nn
        from mlx_lm.models.gated_delta import gated_delta_update

        x = self.inputs(1, 1)
        mx.eval(x, options := self.for_ours(x))

        def ours(before: Any, _: int) -> Any:
            return gated_delta_step(**options | {"z": before[0], "state": before[2]})

        def stock(before: Any, _: int) -> Any:
            both = mx.concatenate([x["conv_state"], x["qkv"]], axis=1)
            q, k, v = self.heads(nn.silu(mx.conv1d(both, x["conv_weight"], groups=both.shape[2])))
            q, k = (mx.fast.rms_norm(one, None, _EPS) / self.sizes[0] for one in (q, k))
            y, state = gated_delta_update(
                q, k, v, x["a"], x["b"], x["A_log"], x["dt_bias"], before[2]
            )
            y = mx.fast.rms_norm(y, x["norm_weight"], _EPS) * before[0]
            return y, mx.contiguous(both[:, 1:]), state

        steps = (chained(layer, (x["z"], None, x["state"]), _LAYERS) for layer in (ours, stock))
        return Race(
            f"{self.counts[0]} and {self.counts[1]} heads of {self.sizes[0]}", _LAYERS, *steps
        )
