"""The frequencies of each RoPE type, in float64.

Each type's function returns arguments for Rotary. `context` is from_config's context_length.
"""

import math
from collections.abc import Callable
from typing import Any

from .keys import SHARE
from .settings import DYNAMIC_NTK, Settings, refuse

Arguments = dict[str, Any]


def geometric_freqs(dims: int, base: float) -> list[float]:
    return [base ** (2 * pair / dims) for pair in range(dims // 2)]


def _stretch(freq: float, factor: float, share: float, kept: float = 1.0) -> float:
    """Divides `share` of a pair's rate by `factor`. Of the rest, it keeps the part `kept`."""
    share = min(max(share, 0.0), 1.0)
    share += (1 - share) * (1 - kept)
    return freq / (1 - share + share / factor)


def _trained_length(settings: Settings) -> float:
    name = "original_max_position_embeddings"
    return settings.number(name if settings.get(name) else "max_position_embeddings")


def _extension(settings: Settings) -> float:
    """How many times longer the context is than in training."""
    if settings.get("factor") is not None:
        return settings.number("factor")
    return settings.number("max_position_embeddings") / _trained_length(settings)


def _default(settings: Settings, dims: int, base: float, context: int | None) -> Arguments:
    return {"base": base}


def _linear(settings: Settings, dims: int, base: float, context: int | None) -> Arguments:
    return {"base": base, "scale": 1 / settings.number("factor")}


def _dynamic(settings: Settings, dims: int, base: float, context: int | None) -> Arguments:
    # Hunyuan gives this name to a fixed change of base.
    if settings.get("alpha") is None or dims <= 2:
        refuse(DYNAMIC_NTK)
    return {"base": base * settings.number("alpha") ** (dims / (dims - 2))}


def _llama3(settings: Settings, dims: int, base: float, context: int | None) -> Arguments:
    """Pairs that turned few times in training are slowed, and those that turned often are kept."""
    factor, length = settings.number("factor"), _trained_length(settings)
    few = settings.number("low_freq_factor", default=1.0)
    often = settings.number("high_freq_factor", default=4.0)
    if often < few:
        refuse(f"high_freq_factor must not be below low_freq_factor, but got {often} and {few}")

    def share(freq: float) -> float:
        turns = length / (math.tau * freq)
        return (often - turns) / (often - few) if often > few else float(turns < few)

    return {"freqs": [_stretch(f, factor, share(f)) for f in geometric_freqs(dims, base)]}


def _yarn_gain(settings: Settings, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    own, shared = (settings.number(n, default=0, zero=True) for n in ("mscale", "mscale_all_dim"))
    usual = gain(own) / gain(shared) if own and shared else gain(1)
    applies = settings.flag("apply_yarn_scaling", "apply_scale", default=True)
    multiplier = settings.number("attn_factor", default=1.0)
    computed = (usual if applies else 1.0) * multiplier
    # Each library reads either attention_factor or the other two keys, so they must agree.
    stated = settings.number("attention_factor", default=computed)
    if (multiplier != 1 or not applies) and not math.isclose(stated, computed, rel_tol=1e-6):
        refuse(
            f"The config is ambiguous: attention_factor is {stated}, "
            f"but attn_factor and apply_yarn_scaling give {computed}"
        )
    return stated


def _yarn(settings: Settings, dims: int, base: float, context: int | None) -> Arguments:
    """As llama3, but with a ramp that is linear in the index of the pair, and a gain."""
    factor, length = _extension(settings), _trained_length(settings)
    if base <= 1:
        refuse(f"YaRN needs a rope_theta above 1, but got {base}")

    def pair_that_turns(name: str, default: float) -> float:
        turns = settings.number(name, default=default, zero=True) or default
        return dims / 2 * math.log(length / (math.tau * turns), base)

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if settings.flag("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    width = last - first or 0.001
    kept = settings.number("extrapolation_factor", default=1.0, zero=True)
    freqs = enumerate(geometric_freqs(dims, base))
    return {
        "freqs": [_stretch(freq, factor, (pair - first) / width, kept) for pair, freq in freqs],
        "mscale": _yarn_gain(settings, factor),
    }


def _longrope(settings: Settings, dims: int, base: float, context: int | None) -> Arguments:
    """One set of factors for the whole context, since keys in a cache cannot change later."""
    reach = "short" if context is not None and context <= _trained_length(settings) else "long"
    factors = settings.numbers(f"{reach}_factor")
    if len(factors) != dims // 2:
        refuse(f"{reach}_factor must have {dims // 2} elements, one a pair, but got {len(factors)}")
    extension = max(_extension(settings), 1)
    mscale = math.sqrt(1 + math.log(extension, max(_trained_length(settings), 2)))
    return {
        "freqs": [a * b for a, b in zip(factors, geometric_freqs(dims, base), strict=True)],
        "mscale": settings.number(f"{reach}_mscale", "attention_factor", default=mscale),
    }


def _proportional(settings: Settings, dims: int, base: float, context: int | None) -> Arguments:
    """Pairs span the whole head, and the slowest of them stand still."""
    moving = int(settings.number(*SHARE, default=1.0, zero=True) * dims // 2)
    factor = settings.number("factor", default=1.0)
    freqs = enumerate(geometric_freqs(dims, base))
    return {"freqs": [freq * factor if pair < moving else math.inf for pair, freq in freqs]}


TYPES: dict[str, Callable[[Settings, int, float, int | None], Arguments]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}

SYNONYMS = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn"}
