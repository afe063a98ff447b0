"""One checked call of the gated delta step. Calling an instance with a dtype runs it."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from .... import _ops
from ...verify.arrays import Inputs, bits_of, check_bits, check_close, decode
from ...verify.oracle import Floats
from . import oracle

_ERROR = 1e-5  # As a share of a head's largest number.
_OF_EACH_TOKEN = "qkv", "a", "b", "z", "mask"


@dataclass(frozen=True)
class StepCall:
    sequences: int = 2
    tokens: int = 1
    heads: tuple[int, int] = (1, 2)  # Of the keys, and of the values.
    sizes: tuple[int, int] = (128, 128)
    taps: int = 4
    options: dict[str, Any] = field(default_factory=dict)
    has_feature_gates: bool = False
    has_three_arrays: bool = False
    has_states: bool = True
    mask: tuple[int, ...] = ()
    fixed: dict[str, float] = field(default_factory=dict)  # Arrays that hold one value.
    view: str = "contiguous"

    def _values(self) -> dict[str, Floats]:
        (key_heads, heads), (key_size, size) = self.heads, self.sizes
        channels, rows = 2 * key_heads * key_size + heads * size, (self.sequences, self.tokens)
        gates = (heads, key_size) if self.has_feature_gates else (heads,)
        shapes = {
            "qkv": (*rows, channels),
            "a": (*rows, *gates),
            "b": (*rows, heads),
            "z": (*rows, heads * size) if self.has_three_arrays else (*rows, heads, size),
            "conv_state": (self.sequences, self.taps - 1, channels),
            "state": (self.sequences, heads, size, key_size),
            "conv_weight": (channels, self.taps, *(1,) * (not self.has_three_arrays)),
            "A_log": (heads,),
            "dt_bias": gates,
            "norm_weight": (size,),
        }
        rng = np.random.default_rng(9)
        values = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
        values["A_log"] -= 2
        fixed = self.fixed | ({} if self.has_states else {"conv_state": 0, "state": 0})
        return values | {name: np.full(shapes[name], value) for name, value in fixed.items()}

    def _run(self, arrays: dict[str, Any]) -> tuple[mx.array, mx.array, mx.array]:
        keys = self.heads[0] * self.sizes[0]
        axes = {"qkv": -1, "conv_state": -1, "conv_weight": 0} if self.has_three_arrays else {}
        parts: dict[str, Any] = {
            name: mx.split(arrays[name], [keys, 2 * keys], axis)
            for name, axis in axes.items()
            if arrays[name] is not None
        }
        out, window, state = _ops.gated_delta_step(
            **arrays | parts, key_heads=self.heads[0], **self.options
        )
        return out, mx.concatenate(list(window), -1) if axes else window, state

    def _check_in_steps(self, arrays: dict[str, Any], outputs: tuple[mx.array, ...]) -> None:
        """The last sequence gets the same bits alone, with its first token in a step of its own."""
        states: dict[str, Any] = {
            name: arrays[name][-1:] if self.has_states else None for name in ("conv_state", "state")
        }
        results = []
        for cut in (slice(1), slice(1, None))[: self.tokens]:
            own = {name: arrays[name][-1:, cut] for name in _OF_EACH_TOKEN if name in arrays}
            out, states["conv_state"], states["state"] = self._run(arrays | own | states)
            results.append(out)
            mx.eval(out)
            mx.synchronize()  # The next step can then update the state in place.
        alone = mx.concatenate(results, 1), *states.values()
        for name, one, whole in zip(("result", "window", "state"), alone, outputs, strict=True):
            check_bits(f"the {name} of a sequence alone", bits_of(one), bits_of(whole)[-1:])

    def __call__(self, dtype: mx.Dtype) -> None:
        inputs = Inputs(self.view)
        arrays: dict[str, Any] = {}
        exact = {}
        for name, values in self._values().items():
            own = mx.float32 if name in ("state", "A_log") else dtype
            arrays[name], exact[name] = inputs.add(name, values, own)
        mask = np.resize(self.mask or 1, (self.sequences, self.tokens)).astype(bool)
        if self.mask:
            arrays["mask"] = mx.array(np.ascontiguousarray(mask.T)).T
        if not self.has_states:
            arrays |= {"conv_state": None, "state": None}

        outputs = self._run(arrays)
        out, window, state = map(bits_of, outputs)
        right = oracle.step(exact, {"key_heads": self.heads[0]} | self.options, mask)
        check_bits("the next window", decode(window, dtype), right[1])
        errors = [
            _ERROR * np.abs(x).max((-1, -2), keepdims=True, initial=0) + 0 * x for x in right[::2]
        ]
        check_close("the result", out.reshape(right[0].shape), dtype, right[0], errors[0])
        check_close("the next state", state, mx.float32, right[2], errors[1])
        idle = ~mask.any(1)
        check_bits(
            "a masked sequence's state", decode(state, mx.float32)[idle], exact["state"][idle]
        )
        if self.sequences:
            self._check_in_steps(arrays, outputs)
        inputs.check(outputs)
