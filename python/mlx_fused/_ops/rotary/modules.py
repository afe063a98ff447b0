"""Learns the rotation of a RoPE module, whatever its class, by calling it.

If it calls ``mx.fast.rope``, that call's arguments give the rotation exactly. Otherwise the angles
are measured. Either way, further calls have to bear the result out.
"""

import copy
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx

from ..._patches import has_patched_call
from .settings import DYNAMIC_NTK

Arguments = dict[str, Any]

# Wider than any head, so that it shows how many features the module leaves alone.
_WIDE = 1024

# The tokens and the offset of each further call. Where a rotation changes with the length of the
# sequence, it does so before the end of one of these.
_CALLS = (3, 0), (1, 37), (300, 5), (2, 1 << 24)

_TOLERANCE = 1e-3

_spying = threading.Lock()


class _Call(NamedTuple):
    out: mx.array
    rope: Arguments | None  # Those of its one call of mx.fast.rope, but the array and the offset.


def _refuse(module: object, why: str) -> NoReturn:
    name = type(module).__name__
    if has_patched_call(module):
        why = f"{name}.__call__ has been patched, and {why}"
    raise TypeError(
        f"[Rotary.from_module] module must be one of RoPE, mlx-lm's RoPE classes or another that "
        f"only rotates, but got {name}: {why}. Describe its rotation with Rotary(...)."
    )


def _call(module: Any, x: mx.array, offset: int) -> _Call:
    seen: list[Arguments] = []
    thread = threading.current_thread()

    def spy(a: mx.array, dims: int, **options: Any) -> Any:
        if threading.current_thread() is thread:
            freqs = options.get("freqs")
            settings = {name: options[name] for name in ("traditional", "base", "scale")}
            seen.append(
                settings | {"dims": dims, "freqs": None if freqs is None else freqs.tolist()}
            )
        return stock(a, dims, **options)

    with _spying:
        stock, mx.fast.rope = mx.fast.rope, spy
        try:
            # The copy takes whatever the module remembers of a call.
            out = copy.copy(module)(mx.array(x), offset=offset)
        finally:
            mx.fast.rope = stock
    if not isinstance(out, mx.array) or out.shape != x.shape:
        raise ValueError("it does not return an array like its input")
    return _Call(out, seen[0] if len(seen) == 1 else None)


def _head_sizes(module: object) -> Iterator[int]:
    """A module that takes only heads of its own size most likely holds that size, or the pairs."""
    yield _WIDE
    held = [
        *getattr(module, "__dict__", {}).values(),
        *(module.values() if isinstance(module, dict) else ()),
    ]
    yield from (2 * x.shape[-1] for x in held if isinstance(x, mx.array) and x.ndim)
    yield from (size for size in held if type(size) is int and 0 < size < _WIDE)


def _measured(turned: mx.array) -> Arguments:
    """`turned[i]` is what becomes of feature i at position 1."""
    rows: Any = turned.tolist()
    partner = max(range(1, len(rows)), key=lambda j: abs(rows[0][j]))
    pairs = [(i, i + partner) for i in range(0, len(rows) - 1, 2) if partner == 1]
    pairs = pairs or [(i, i + partner) for i in range(min(partner, len(rows) - partner))]
    angles = [math.atan2(rows[i][j], rows[i][i]) for i, j in pairs]
    while partner == 1 and angles and angles[-1] == 0:
        angles.pop()
    freqs = [1 / angle if angle else math.inf for angle in angles]
    return {"dims": 2 * len(freqs), "freqs": freqs, "traditional": partner == 1}


def _learn(module: object, size: int) -> tuple[Arguments, Arguments | None]:
    """The rotation, and the arguments of mx.fast.rope if it came from those."""
    features = mx.eye(size)[None, :, None]
    gain = _call(module, features, 0).out[0, 0, 0, 0].item()
    turned, rope = _call(module, features, 1)
    return (rope or _measured(turned[0, :, 0])) | {"mscale": gain}, rope


def _confirm(module: object, size: int, make: Any, arguments: Arguments, rope: object) -> None:
    if arguments["dims"] == _WIDE:
        _refuse(module, "it rotates a head of any size whole, so that size is not known")
    rotary = make(**arguments)
    for tokens, offset in _CALLS:
        x = mx.sin(mx.arange(2.0 * tokens * size)).reshape(1, 2, tokens, size)
        out, again = _call(module, x, offset)
        if rope and again and again != rope:
            raise ValueError(f"[Rotary.from_module] {DYNAMIC_NTK}.")
        ours = rotary(x[0].swapaxes(0, 1), offset + mx.arange(tokens)).swapaxes(0, 1)
        # Far out, the module's float32 angles are too coarse for anything but lengths to agree.
        a, b = (y if offset < 1000 else y.square().mean(-1) for y in (out[0], ours))
        if not mx.allclose(a, b, atol=_TOLERANCE * abs(arguments["mscale"])):
            _refuse(module, "what it computes is no Rotary")


def rotary_of_module(make: Any, module: object) -> Any:
    """`make` is the class Rotary."""
    errors = []
    with mx.stream(mx.cpu):
        for size in dict.fromkeys(_head_sizes(module)):
            try:
                arguments, rope = _learn(module, size)
            except (IndexError, TypeError, ValueError) as error:
                errors.append(error)
                continue
            _confirm(module, size, make, arguments, rope)
            return make(**arguments)
    _refuse(module, f"calling it on heads and an offset failed ({errors[0]})")
