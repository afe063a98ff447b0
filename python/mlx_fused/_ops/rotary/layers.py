"""Finds the layers that a call asks about, and what the config says about each of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from . import families, keys
from .model import Model
from .sections import by_layer_type
from .settings import Config, Settings, refuse

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_CHUNKED, _CROSS = "chunked_attention", "cross_attention"
_WITHOUT_ATTENTION = (_LINEAR, "mamba", "conv", "conv_mixer", "recurrent", "mlp", "moe")
_COMPRESSION = {0: _SLIDING, 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
_MAX_LAYERS = 4096

# Keys for one type of layer, and those that they stand in for.
_OWN_SIZES = {
    _FULL: {"global_head_dim": "head_dim"},
    _SLIDING: {
        "swa_head_dim": "head_dim",
        "swa_qk_rope_head_dim": "qk_rope_head_dim",
        "num_swa_attention_heads": "num_attention_heads",
        "swa_num_attention_heads": "num_attention_heads",
    },
}


class Layer(NamedTuple):
    number: int | None  # None if the config does not say where the layers of this type are.
    kind: str


def _lists(config: Config) -> dict[str, list[Any]]:
    """The lists that have an entry for each layer. An empty one counts as absent."""
    names = [k for k in keys.PER_LAYER if k != "rope_theta" or isinstance(config.get(k), list)]
    return {name: values for name in names if (values := Settings(config).entries(name))}


def _overrides(config: Config) -> dict[int, Config]:
    given = config.get("per_layer_config") or {}
    if not isinstance(given, Mapping) or not all(
        str(index).isdecimal() and isinstance(own, Mapping) for index, own in given.items()
    ):
        refuse(f"per_layer_config must map the indices of layers to objects, but got {given!r}")
    return {int(index): own for index, own in given.items()}


def _interval(model: Model) -> int:
    """Every how many layers one has no RoPE, or 0. A list of such layers takes precedence."""
    settings = model.settings
    if any(map(model.config.get, keys.ROTATING_LAYERS)):
        return 0
    given = settings.get(*keys.UNROTATED_INTERVAL)
    return settings.integer(*keys.UNROTATED_INTERVAL) if given else 0


def _dense_layers(model: Model) -> list[int]:
    """Cohere's dense layers in front, if they rotate although they do not slide."""
    settings = model.settings
    if model.family != "cohere2_moe" or settings.get("prefix_dense_sliding_window_pattern") != 1:
        return []
    if kinds := settings.entries("mlp_layer_types"):
        return [index for index, kind in enumerate(kinds) if kind == "dense"]
    return list(range(int(settings.number("first_k_dense_replace", default=0, zero=True))))


def _cross_layers(model: Model) -> list[int]:
    """Llama 3.2 Vision's layers that attend to the image, without RoPE."""
    if model.family != "mllama":
        return []
    return [int(index) for index in model.settings.numbers("cross_attention_layers")]


def _count(model: Model) -> int:
    """How many layers to tell apart by their index. It is 0 if the config gives no reason to."""
    config, settings = model.config, model.settings
    lists = [settings.entries("layer_types"), *_lists(config).values()]
    if model.family in families.COMPRESSED:
        lists.append(settings.entries("compress_ratios"))
    if length := next(filter(None, map(len, lists)), 0):
        return length
    marked = [*_overrides(config), *_dense_layers(model), *_cross_layers(model)]
    scaled = settings.get("rope_scaling_layers") is not None
    if scaled or ((marked or _interval(model)) and config.get("num_hidden_layers")):
        return min(settings.integer("num_hidden_layers"), _MAX_LAYERS)
    if marked:
        return min(max(marked) + 2, _MAX_LAYERS)
    return min(_interval(model), _MAX_LAYERS)


def _entry(model: Model, name: str, index: int | None) -> Any:
    values = _lists(model.config).get(name)
    if values is None or index is None:
        return None
    if index >= len(values):
        refuse(f"{name} must have an entry for layer {index}, but has only {len(values)}")
    return values[index]


def _is_listed_to_rotate(model: Model, index: int | None) -> bool:
    # Despite its name, no_rope_layers has a 1 for a layer with RoPE.
    entries = Settings({name: _entry(model, name, index) for name in keys.ROTATING_LAYERS})
    interval = _interval(model)
    skipped = interval and index is not None and (index + 1) % interval == 0
    return entries.flag(*keys.ROTATING_LAYERS, default=True) and not skipped


def _known_kind(model: Model, index: int | None) -> str | None:
    if index is None:
        return None
    if index < len(listed := model.settings.entries("layer_types")):
        return str(listed[index])
    if index in _cross_layers(model):
        return _CROSS
    if model.family == "llama4" and model.config.get("attention_chunk_size", True):
        return _CHUNKED if _is_listed_to_rotate(model, index) else _FULL
    ratios = model.settings.entries("compress_ratios")
    if model.family in families.COMPRESSED and index < len(ratios):
        ratio = Settings({"compress_ratios": ratios[index]}).integer("compress_ratios", zero=True)
        return _COMPRESSION.get(ratio, _COMPRESSION[4])
    return None


def _is_windowed(config: Config) -> bool:
    slides = _SLIDING in Settings(config).entries("layer_types")
    return bool(config.get("sliding_window", slides or config.get("sliding_window_pattern")))


def _possible_kinds(model: Model) -> list[str]:
    """The types that a layer may have, when the config does not list them."""
    if model.family in families.COMPRESSED:
        return list(_COMPRESSION.values())
    if nested := by_layer_type(model):
        return list(nested)
    if model.family in families.ROTATED_LINEAR_ATTENTION and model.config.get("layer_group_size"):
        return [_FULL, _LINEAR]
    return [_FULL, _SLIDING]


def _telling_kinds(model: Model) -> list[str]:
    """The names that the family's or the config's rules go by. Without such rules, any will do."""
    if model.family == "llama4":
        return [_FULL, _CHUNKED, _SLIDING]
    if model.family == "bailing_hybrid":
        return [_FULL, _LINEAR]
    if _cross_layers(model):
        return [_FULL, _CROSS]
    has_own_size = any(
        model.settings.get(k) is not None for own in _OWN_SIZES.values() for k in own
    )
    return (
        [_FULL, _SLIDING] if has_own_size or not _family_rotates(model, Layer(None, _FULL)) else []
    )


def _check_layer_type(model: Model, layer_type: str) -> None:
    kinds = [*by_layer_type(model), *map(str, model.settings.entries("layer_types"))]
    differ_by_type = any(map(model.settings.get, (*keys.LOCAL_BASE, "yarn_only_types")))
    if differ_by_type or model.family in families.COMPRESSED:
        kinds += _possible_kinds(model)
    kinds = kinds or _telling_kinds(model)
    if kinds and layer_type not in kinds:
        known = ", ".join(dict.fromkeys(kinds))
        refuse(f"layer_type must be one of {known}, but got {layer_type!r}")


def _check_index(model: Model, index: int, layer_type: str | None) -> None:
    listed = model.settings.entries("layer_types")
    limit = len(listed) or model.config.get("num_hidden_layers")
    if isinstance(limit, int) and index >= limit:
        refuse(f"layer must be below the model's {limit} layers, but got {index}")
    crossing = model.config.get("cross_attention_layers")
    if isinstance(crossing, list | tuple) and index in crossing and not _cross_layers(model):
        keys.refuse_unknown("cross_attention_layers")
    if listed and layer_type not in (None, listed[index]):
        refuse(f"layer_type must be that of layer {index}, {listed[index]}, but got {layer_type!r}")


def _has_attention(model: Model, kind: str) -> bool:
    rotates_anyway = kind == _LINEAR and model.family in families.ROTATED_LINEAR_ATTENTION
    return kind not in _WITHOUT_ATTENTION or rotates_anyway


def chosen_layers(model: Model, layer_type: str | None, index: int | None) -> list[Layer]:
    """Every layer that the arguments may mean. A layer of unknown type is there once for each."""
    if layer_type is not None:
        _check_layer_type(model, layer_type)
    indices: list[int | None] = [index]
    if index is None:
        indices = [*range(_count(model))] or [None]
    else:
        _check_index(model, index, layer_type)
    possible = [layer_type] if layer_type else _possible_kinds(model)
    layers = []
    for number in indices:
        known = _known_kind(model, number)
        layers += [Layer(number, kind) for kind in ([known] if known else possible)]
    if layer_type:
        return [layer for layer in layers if layer.kind == layer_type] or [Layer(index, layer_type)]
    return [layer for layer in layers if _has_attention(model, layer.kind)] or layers


def _family_rotates(model: Model, layer: Layer) -> bool:
    if (layer.kind == _CROSS and _cross_layers(model)) or layer.number in _cross_layers(model):
        return False
    if not _has_attention(model, layer.kind):
        return False
    if layer.kind == _SLIDING or layer.number in _dense_layers(model):
        return True
    if model.family in families.SLIDING_ONLY_IF_WINDOWED:
        return not _is_windowed(model.config)
    # What the config says of these layers outweighs the family's habit.
    stated = model.config.get("layer_rope_theta") or by_layer_type(model).get(layer.kind)
    return bool(stated) or model.family not in families.SLIDING_ONLY


def model_at(model: Model, layer: Layer) -> Model | None:
    """The model with this layer's values in place of the lists, or None if it does not rotate."""
    number, kind = layer
    base = _entry(model, "layer_rope_theta", number)
    if base == 0 or not _is_listed_to_rotate(model, number) or not _family_rotates(model, layer):
        return None
    config, defaults = dict(model.config), dict(model.defaults)
    for name, single in (("rope_theta",) * 2, ("partial_rotary_factors", "partial_rotary_factor")):
        if (value := _entry(model, name, number)) is not None:
            config[single] = value
    # Muse reads this list only for its zeros.
    config["layer_rope_theta"] = None if model.family.startswith("muse_") else base

    for name, usual in _OWN_SIZES.get(kind, {}).items():
        if model.settings.get(name) is not None:
            config[usual] = model.settings.integer(name, zero=True)
    if kind == _LINEAR and model.family == "bailing_hybrid":
        # These keys describe its MLA layers.
        config.update(qk_rope_head_dim=None, rotary_dim=None, rope_interleave=False)
        del defaults["qk_rope_head_dim"]
    if number is not None:
        config.update(_overrides(model.config).get(number, {}))
    return Model(config, model.family, defaults)


def reason_not_to_rotate(model: Model, layer: Layer) -> str:
    """The key or the family that leaves this layer without RoPE, while others have it."""
    if _entry(model, "layer_rope_theta", layer.number) == 0:
        return "layer_rope_theta"
    if not _is_listed_to_rotate(model, layer.number):
        names = keys.ROTATING_LAYERS + keys.UNROTATED_INTERVAL
        return next(filter(model.config.get, names), model.family)
    if not _family_rotates(model, layer):
        return "cross_attention_layers" if _cross_layers(model) else model.family
    if by_layer_type(model).get(layer.kind, {}) is None:
        return f"A null RoPE section for {layer.kind}"
    return " or ".join(reasons_to_differ(model)) or f"A rotated size of 0 for {layer.kind}"


def reasons_to_differ(model: Model) -> list[str]:
    """The keys that can set layers of one type apart."""
    others = ("per_layer_config", "rope_scaling_layers")
    return [
        *_lists(model.config),
        *(name for name in others if model.config.get(name)),
        *([keys.UNROTATED_INTERVAL[0]] if _interval(model) else []),
        *(["prefix_dense_sliding_window_pattern"] if _dense_layers(model) else []),
    ]
