"""``Rotary``: a rotation, described once per model."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, NoReturn

import mlx.core as mx

from ..._extension import ext
from ..types import Stream
from .config import arguments_from_config
from .modules import rotary_of_module
from .scaling import geometric_freqs

_MAX_FEATURES = 1 << 20
_MAX_AXES = 256
_LARGEST_FLOAT32 = 3.4e38


def _refuse(rule: str, value: object, kind: type[Exception] = ValueError) -> NoReturn:
    raise kind(f"[Rotary] {rule}, but got {value}.")


def _integer(name: str, value: object, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        _refuse(f"{name} must be an int", type(value).__name__, TypeError)
    if not 0 <= int(value) <= highest:
        _refuse(f"{name} must be from 0 to {highest}", value)
    return int(value)


def _real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        _refuse(f"{name} must be a number", type(value).__name__, TypeError)
    return float(value)


def _finite(name: str, value: object) -> float:
    number = _real(name, value)
    if not abs(number) <= _LARGEST_FLOAT32:
        _refuse(f"{name} must be finite", value)
    return number


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        _refuse(f"{name} must be a bool", type(value).__name__, TypeError)
    return value


def _per_pair(name: str, values: Any, pairs: int) -> Sequence[object]:
    if hasattr(values, "tolist"):
        if values.ndim != 1:
            _refuse(f"{name} must have shape ({pairs},)", tuple(values.shape))
        values = values.tolist()
    if isinstance(values, str | bytes) or not isinstance(values, Sequence):
        _refuse(f"{name} must be a sequence or an array", type(values).__name__, TypeError)
    if len(values) != pairs:
        _refuse(f"{name} must have dims / 2 = {pairs} elements", len(values))
    return values


def _divisors(dims: int, base: object, freqs: object, scale: float) -> list[float]:
    if (base is None) == (freqs is None) and (dims > 0 or base is not None):
        _refuse(
            "Exactly one of base and freqs must be given", "neither" if base is None else "both"
        )
    if freqs is not None:
        divisors = [_real("each of freqs", freq) for freq in _per_pair("freqs", freqs, dims // 2)]
    elif base is None:
        divisors = []
    elif 0 < (number := _real("base", base)) < math.inf:
        divisors = geometric_freqs(dims, number)
    else:
        _refuse("base must be positive and finite", base)
    for pair, divisor in enumerate(divisors):
        if divisor == 0 or not math.isfinite(scale / divisor):
            _refuse("freqs are divisors, and must not be zero or NaN", f"{divisor} for pair {pair}")
    return divisors


class Rotary:
    """A rotation of pairs of features by angles that grow with position. Immutable.

    Pair i has the angle ``position * scale / freqs[i]``. Make one per model, and pass it to
    ``rope_pool_fused`` or ``append_kv``, or call it.

    Args:
        dims: How many features to rotate. The rest pass through; ``Rotary(0)`` rotates nothing.
        base: Gives ``freqs[i] = base ** (2 * i / dims)``.
        freqs: ``dims / 2`` divisors instead, which may be negative or infinite. An array is
            evaluated now.
        traditional: Pair i is features ``(2i, 2i + 1)`` instead of ``(i, i + dims / 2)``.
        scale: Multiplies the positions.
        mscale: Multiplies the rotated features, as YaRN and LongRoPE do.
        start: The first rotated feature.
        axes: For M-RoPE: ``axes[i]`` is the row of ``positions`` that pair i reads.

    Example:
        >>> rotary = Rotary(32, base=10000.0, start=32)
        >>> rotary(mx.ones((3, 4, 64)), mx.array([0, 1, 2])).shape
        (3, 4, 64)
    """

    __slots__ = ("_native", "_remake", "_table_length", "_text")
    _native: ext.Rotary
    _remake: Callable[[], "Rotary"]
    _table_length: int | None
    _text: str

    # All work is done here and not in __init__, which could be called again on a live object.
    def __new__(
        cls,
        dims: int,
        *,
        base: float | None = None,
        freqs: Sequence[float] | mx.array | None = None,
        traditional: bool = False,
        scale: float = 1.0,
        mscale: float = 1.0,
        start: int = 0,
        axes: Sequence[int] | mx.array | None = None,
    ) -> "Rotary":
        dims = _integer("dims", dims, _MAX_FEATURES)
        if dims % 2:
            _refuse("dims must be even", dims)
        start = _integer("start", start, _MAX_FEATURES)
        traditional = _flag("traditional", traditional)
        scale, mscale = _finite("scale", scale), _finite("mscale", mscale)
        divisors = _divisors(dims, base, freqs, scale)
        given_axes = () if axes is None else _per_pair("axes", axes, dims // 2)
        rows = [_integer("each of axes", axis, _MAX_AXES - 1) for axis in given_axes]

        options: dict[str, Any] = {
            name: value
            for name, value, default in (
                ("base", base, None),
                ("freqs", None if freqs is None else divisors, None),
                ("traditional", traditional, False),
                ("scale", scale, 1.0),
                ("mscale", mscale, 1.0),
                ("start", start, 0),
                ("axes", rows, []),
            )
            if value != default
        }
        shown = (f", {k}={'[...]' if isinstance(v, list) else v}" for k, v in options.items())
        return cls._assemble(
            ext.rotary_from_freqs(divisors, rows, start, traditional, scale, mscale),
            partial(cls, dims, **options),
            None,
            f"Rotary({dims}{''.join(shown)})",
        )

    @classmethod
    def _assemble(
        cls, native: ext.Rotary, remake: Callable[[], "Rotary"], length: int | None, text: str
    ) -> "Rotary":
        self = object.__new__(cls)
        for name, value in zip(Rotary.__slots__, (native, remake, length, text), strict=True):
            object.__setattr__(self, name, value)
        return self

    @classmethod
    def from_tables(cls, cos: mx.array, sin: mx.array, *, traditional: bool = False) -> "Rotary":
        """A rotation that reads its angles from float32 tables ``[max_position, dims / 2]``.

        The tables are evaluated and copied now. A position outside them makes that token's
        rotated features NaN; ``validate=True`` raises instead.
        """
        for name, values in (("cos", cos), ("sin", sin)):
            if not isinstance(values, mx.array):
                _refuse(f"{name} must be an mx.array", type(values).__name__, TypeError)
            if values.dtype != mx.float32:
                _refuse(f"{name} must be float32", values.dtype)
            if values.ndim != 2 or values.size == 0 or values.shape[1] > _MAX_FEATURES // 2:
                _refuse(f"{name} must have shape [max_position, dims / 2]", values.shape)
        if sin.shape != cos.shape:
            _refuse(f"sin must have the shape of cos, {cos.shape}", sin.shape)
        table = mx.stack([cos, sin], axis=-1)
        # A lazy array can be evaluated only by the thread that made it, so none may be kept.
        halves = table[..., 0], table[..., 1]
        mx.eval(table, halves)
        return cls._assemble(
            ext.rotary_from_table(table, _flag("traditional", traditional)),
            partial(cls.from_tables, *halves, traditional=traditional),
            cos.shape[0],
            f"Rotary.from_tables({cos.shape[0]} x {cos.shape[1]}, traditional={traditional})",
        )

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, Any] | str | os.PathLike[str],
        *,
        layer_type: str | None = None,
        layer: int | None = None,
        traditional: bool | None = None,
        context_length: int | None = None,
    ) -> "Rotary":
        """The rotation that a Hugging Face config describes. Without RoPE, it is ``Rotary(0)``.

        Args:
            config: A mapping, a JSON file, or a model's folder with a ``config.json``.
            layer_type: Such as ``"sliding_attention"``, for a model whose layers differ.
            layer: A layer's index, for a model in which layers of one type differ.
            traditional: Whether pairs are adjacent. Left out, a key of the config decides, or else
                the family's published weights. ``False`` overrides all but ``rope_traditional``.
            context_length: The most tokens that a sequence will have. LongRoPE takes its short
                factors if this is at most the original length, and otherwise its long ones.

        Raises:
            ValueError: The config is ambiguous or has a RoPE key that is not known, the chosen
                layers rotate differently or only some of them rotate, or the frequencies depend on
                the sequence's length (dynamic NTK), which needs ``rope``.
        """
        if traditional is not None:
            _flag("traditional", traditional)
        return cls(**arguments_from_config(config, layer_type, layer, traditional, context_length))

    @classmethod
    def from_module(cls, module: object) -> "Rotary":
        """The rotation of a module that is called as ``mlx.nn.RoPE`` is, whatever its class.

        Raises:
            TypeError: Calling the module shows that it does more or other than rotate.
            ValueError: Its frequencies depend on the sequence's length (dynamic NTK).
        """
        rotary: Rotary = rotary_of_module(cls, module)
        return rotary

    def __call__(self, x: mx.array, positions: mx.array, *, stream: Stream = None) -> mx.array:
        """Rotate ``x``, ``[T, H, D]``, with the bits that ``rope_pool_fused`` gives ``q_rot``."""
        return ext.apply_rotary(self._native, x, positions, stream)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("[Rotary] A Rotary is immutable; make a new one.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("[Rotary] A Rotary is immutable; make a new one.")

    def __deepcopy__(self, memo: object) -> "Rotary":
        return self

    def __reduce__(self) -> tuple[Callable[[], "Rotary"], tuple[()]]:
        return self._remake, ()

    def __repr__(self) -> str:
        return self._text


Rotary.__module__ = "mlx_fused"


def native_rotation(op: str, rotary: Rotary) -> ext.Rotary:
    if not isinstance(rotary, Rotary):
        raise TypeError(f"[{op}] rotary must be a Rotary, but got {type(rotary).__name__}.")
    return rotary._native


def table_length(rotary: Rotary | None) -> int | None:
    """How many positions a rotation's cos/sin table has, if it reads one."""
    return None if rotary is None else rotary._table_length
