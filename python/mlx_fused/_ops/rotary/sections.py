"""Finds the RoPE section that applies to a layer."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from . import families, keys
from .model import Model
from .settings import Config, Settings, refuse


def _merged(model: Model) -> Config:
    """The RoPE section, under its old name or its new one."""
    config = model.config
    merged: dict[str, Any] = {}
    for key in keys.SECTIONS:
        section = config.get(key) or {}
        if not isinstance(section, Mapping):
            refuse(f"{key} must be an object, but got {section!r}")
        for name, value in section.items():
            if merged.get(name) is None:
                merged[name] = value
            elif value not in (None, merged[name]):
                refuse(
                    f"The config is ambiguous: {name} is {merged[name]!r} in rope_parameters, "
                    f"but {value!r} in rope_scaling"
                )
    for name, other in (pair for names in keys.IN_EITHER_PLACE for pair in product(names, names)):
        inside, outside = merged.get(name), config.get(other)
        if None not in (inside, outside) and inside != outside:
            refuse(
                f"The config is ambiguous: {name} is {inside!r} in its RoPE section, "
                f"but {'' if other == name else f'{other} is '}{outside!r} outside it"
            )
    if not merged and model.family in families.NEEDS_SECTION:
        refuse(f"The config must give rope_parameters, since {model.family} has no plain default")
    return merged or model.defaults.get("rope_parameters", {})


def by_layer_type(model: Model) -> dict[str, Config | None]:
    """Each layer type's section, if the config has one for each. None means no RoPE."""
    merged, listed = _merged(model), model.settings.entries("layer_types")
    nested = {
        name: value
        for name, value in merged.items()
        if isinstance(value, Mapping)
        or (value is None and (name in listed or str(name).endswith("_attention")))
    }
    flat = {k: v for k, v in merged.items() if k not in nested and v is not None}
    # Older versions of transformers add these two to any section.
    length = "original_max_position_embeddings"
    shared = {length: flat.pop(length, None)}
    if flat.get("rope_type") == "default":
        del flat["rope_type"]
    if nested and flat:
        refuse(
            f"The config is ambiguous: it has RoPE settings for {', '.join(nested)}, "
            f"but also {', '.join(sorted(flat))} for no layer type"
        )
    return {kind: None if own is None else {**shared, **own} for kind, own in nested.items()}


def _unscaled(section: Config) -> Config:
    return {**section, "rope_type": "default", "type": None}


def _compressed(model: Model, section: Config) -> Config:
    """DeepSeek-V4's layers that compress keys. Their YaRN has no gain."""
    base = model.settings.number("compress_rope_theta")
    return {"attention_factor": 1.0, **section, "rope_theta": base}


def _is_scaled(settings: Settings, index: int | None, kind: str) -> bool:
    if settings.get("rope_scaling_layers") is not None:
        return index in settings.entries("rope_scaling_layers")
    return kind in (settings.entries("yarn_only_types") or [kind])


def section_of(model: Model, index: int | None, kind: str) -> Config | None:
    """A layer's RoPE section, or None if the config gives it no RoPE."""
    settings, nested = model.settings, by_layer_type(model)
    if model.family in families.COMPRESSED:
        ratios = settings.entries("compress_ratios")
        compresses = kind not in ("sliding_attention", "main")
        if index is not None and index < len(ratios):
            compresses = bool(ratios[index])
        kind = "compress" if compresses else "main"
        if not nested:
            section = _merged(model)
            return _compressed(model, section) if compresses else _unscaled(section)
    elif model.config.get("compress_rope_theta"):
        keys.refuse_unknown("compress_rope_theta")

    local: Config = {}
    if kind == "sliding_attention" and settings.get(*keys.LOCAL_BASE) is not None:
        local = {"rope_theta": settings.number(*keys.LOCAL_BASE)}
    if nested:
        if kind not in nested:
            refuse(f"The config has RoPE settings for {', '.join(nested)}, but none for {kind}")
        own = nested[kind]
        return own if own is None or Settings(own).get(*keys.BASE) else {**own, **local}

    section = _merged(model)
    if local:
        scales_all = model.family in ("modernbert", "dots3_note")
        section = {**section, **dict.fromkeys(keys.BASE), **local}
        return section if scales_all else _unscaled(section)
    return section if _is_scaled(settings, index, kind) else _unscaled(section)
