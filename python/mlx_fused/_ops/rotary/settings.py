"""Loads a config, and reads checked values from it."""

import json
import math
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

Config = Mapping[str, Any]

DYNAMIC_NTK = (
    "Dynamic NTK scaling depends on the sequence's length, and a Rotary is fixed; "
    "call mlx_fused.rope with the base for that length"
)

# Configs are kilobytes. A larger file is probably the weights.
_MAX_FILE_BYTES = 64 << 20


def refuse(text: str) -> NoReturn:
    raise ValueError(f"[Rotary.from_config] {text}.")


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged and merged[key] != value:
            refuse(f"The config is ambiguous: {key} is both {merged[key]!r} and {value!r}")
        merged[key] = value
    return merged


def load(config: object) -> Config:
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, str | os.PathLike):
        raise TypeError(
            "[Rotary.from_config] config must be a mapping or a path, "
            f"but got {type(config).__name__}."
        )
    path = Path(config).expanduser()
    if path.is_dir():
        path /= "config.json"
    if not path.exists():
        raise FileNotFoundError(
            "[Rotary.from_config] config must be a local JSON file or a folder with a "
            f"config.json, but {path} does not exist."
        )
    if path.stat().st_size > _MAX_FILE_BYTES:
        refuse(f"A config must be under {_MAX_FILE_BYTES >> 20} MiB, but {path} is larger")
    try:
        # Given bytes, json finds the encoding and drops a byte-order mark.
        loaded = json.loads(path.read_bytes(), object_pairs_hook=_without_conflicts)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        refuse(f"{path} is not valid JSON: {error}")
    if not isinstance(loaded, dict):
        refuse(f"{path} must hold a JSON object, but holds a {type(loaded).__name__}")
    return loaded


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


class Settings:
    """Mappings in order of precedence. A null counts as absent, and a key may have synonyms."""

    def __init__(self, *layers: Config) -> None:
        self.layers = layers

    def get(self, *names: str) -> Any:
        for layer in self.layers:
            found = [(name, layer[name]) for name in names if layer.get(name) is not None]
            for name, value in found[1:]:
                if value != found[0][1]:
                    refuse(
                        f"The config is ambiguous: {found[0][0]} is {found[0][1]!r}, "
                        f"but {name} is {value!r}"
                    )
            if found:
                return found[0][1]
        return None

    def number(self, *names: str, default: float | None = None, zero: bool = False) -> float:
        value = self.get(*names)
        if value is None:
            if default is None:
                refuse(f"The config must give {names[0]}, but does not")
            return default
        if not is_number(value) or value < 0 or (value == 0 and not zero):
            refuse(f"{names[0]} must be a positive number, but got {value!r}")
        return float(value)

    def integer(self, *names: str, zero: bool = False) -> int:
        value = self.number(*names, zero=zero)
        if value != int(value):
            refuse(f"{names[0]} must be a whole number, but got {value!r}")
        return int(value)

    def numbers(self, name: str) -> list[float]:
        values = self.get(name)
        if not isinstance(values, list | tuple) or not all(is_number(v) and v >= 0 for v in values):
            refuse(f"{name} must be a list of positive numbers, but got {values!r}")
        return [float(value) for value in values]

    def entries(self, name: str) -> list[Any]:
        values = self.get(name)
        if values is not None and not isinstance(values, list | tuple):
            refuse(f"{name} must be a list, but got {values!r}")
        return list(values or ())

    def flag(self, *names: str, default: bool = False) -> bool:
        value = self.get(*names)
        if value is not None and value not in (True, False):
            refuse(f"{names[0]} must be true or false, but got {value!r}")
        return default if value is None else bool(value)
