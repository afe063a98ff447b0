"""Works out a model's rotation from its Hugging Face config, or says why it cannot."""

from numbers import Integral
from typing import NoReturn

from . import families, keys
from .layers import Layer, chosen_layers, model_at, reason_not_to_rotate, reasons_to_differ
from .model import Model, check_understood, find_model, has_rope
from .scaling import SYNONYMS, TYPES, Arguments
from .sections import section_of
from .settings import Config, Settings, load, refuse

_NO_ROPE: Arguments = {"dims": 0}


def _first(settings: Settings, *choices: tuple[str, ...]) -> int:
    """The first size that is given. A later name may mean something else beside an earlier one."""
    given = (names for names in choices if settings.get(*names) is not None)
    return settings.integer(*next(given, choices[0]))


def _head_size(settings: Settings) -> int:
    for layer in settings.layers:
        for name in ("head_dim", "attention_head_dim", "kv_channels", "hidden_size_per_head"):
            if layer.get(name) is not None:
                return settings.integer(name)
    hidden = _first(settings, ("hidden_size", "n_embd", "d_model"), ("model_dim",), ("hidden_dim",))
    heads = _first(settings, ("num_attention_heads", "n_head", "n_heads"), ("num_heads",))
    if hidden % heads:
        refuse(
            f"The config must give head_dim, since {heads} heads do not divide a width of {hidden}"
        )
    return hidden // heads


def _rotated_size(settings: Settings, kind: str) -> int:
    # MLA rotates a tensor of its own.
    for name in ("rope_dim", "qk_rope_head_dim", "rotary_dim"):
        if settings.get(name) is not None:
            return settings.integer(name, zero=True)
    share = settings.number(*keys.SHARE, default=1.0, zero=True)
    if share > 1:
        refuse(f"partial_rotary_factor must be at most 1, but got {share}")
    return int(_head_size(settings) * (1 if kind == "proportional" else share))


def _check_share(settings: Settings, given: Settings, dims: int) -> None:
    """A size and a share of the head must agree. Beside MLA's size, a share has no one meaning."""
    sizes = [name for name in ("rope_dim", "rotary_dim") if settings.get(name) is not None]
    shares = [name for name in keys.SHARE if given.get(name) is not None]
    if not (sizes and shares) or settings.get("qk_rope_head_dim") is not None:
        return
    try:
        head = _head_size(settings)
    except ValueError:  # The size is enough.
        return
    if abs(head * (share := given.number(*keys.SHARE, zero=True)) - dims) >= 1:
        refuse(
            f"The config is ambiguous: {sizes[0]} is {dims}, "
            f"but {shares[0]} is {share} of a head of {head}"
        )


def _start(settings: Settings, family: str, dims: int) -> int:
    if family not in families.COMPRESSED:
        return 0
    if dims > (head := _head_size(settings)):
        refuse(f"head_dim must be at least the {dims} rotated features, but got {head}")
    return head - dims


def _axes(settings: Settings, family: str, pairs: int) -> list[int] | None:
    """For M-RoPE: which of time, height and width each pair reads."""
    if settings.get("mrope_section") is None:
        return None
    if family in families.OTHER_MROPE:
        refuse(f"The M-RoPE of {family} is not known here; give Rotary its freqs and axes")
    sections = [int(size) for size in settings.numbers("mrope_section")]
    if sum(sections) != pairs:
        refuse(f"mrope_section must add up to the {pairs} pairs, but got {sections}")
    if not settings.flag("mrope_interleaved", "interleaved"):
        return [axis for axis, size in enumerate(sections) for _ in range(size)]
    # The axes take turns, and the first takes the turns of any that has had its share.
    turns = (divmod(pair, len(sections)) for pair in range(pairs))
    return [axis if turn < sections[axis] else 0 for turn, axis in turns]


def _type(section: Config, family: str) -> str:
    names = {key: section.get(key) for key in ("rope_type", "type")}
    # Phi-3's first configs call LongRoPE "yarn".
    is_old_phi = family == "phi3" and section.get("long_factor") is not None
    synonyms = SYNONYMS | {"yarn": "longrope"} if is_old_phi else SYNONYMS
    kind = Settings({k: synonyms.get(str(v), v) for k, v in names.items()}).get(*names)
    for name in ("factor", "long_factor", "short_factor", "alpha"):
        if kind is None and section.get(name) is not None:
            refuse(
                f"The config is ambiguous: its RoPE section has a factor but no rope_type ({name})"
            )
    if kind is not None and str(kind) not in TYPES:
        refuse(f"rope_type must be one of {', '.join([*TYPES, *SYNONYMS])}, but got {kind!r}")
    return str(kind or "default")


def _is_adjacent(model: Model, section: Config, traditional: bool | None) -> bool:
    """The caller decides, or else a key, or else the family."""
    config = model.config
    if traditional is not None or config.get("rope_traditional") is not None:
        # The other keys describe the checkpoint, whose weights may have been reordered since.
        return traditional or Settings(config).flag("rope_traditional")
    given = Settings(section, config)
    votes = {
        place.flag(name) == (name in keys.ADJACENT): name
        for place in map(Settings, given.layers)
        for name in keys.ADJACENT + keys.HALVES
        if place.get(name) is not None
    }
    if (style := config.get("rope_style")) is not None:
        if style not in ("half", "interleave", "interleaved"):
            refuse(f"rope_style must be half, interleave or interleaved, but got {style!r}")
        votes[style != "half"] = "rope_style"
    if given.get(*keys.EMBEDDING) == "rope_gptj":
        votes[True] = "rope_gptj"
    if len(votes) > 1:
        refuse(
            f"The config is ambiguous: {votes[True]} says that pairs are adjacent, "
            f"but {votes[False]} says that they are not; pass traditional"
        )
    return next(iter(votes), model.family in families.ADJACENT)


def _position_scale(settings: Settings, family: str, kind: str) -> float:
    scale = settings.number("rope_position_scale", default=1.0)
    if scale != 1 and kind != "default":
        refuse(f"The config is ambiguous: it has both a rope_position_scale and {kind} scaling")
    return -scale if family in families.BACKWARDS else scale


def _arguments(
    whole: Model, layer: Layer, traditional: bool | None, context_length: int | None
) -> Arguments:
    model = model_at(whole, layer)
    if model is None or not has_rope(model):
        keys.check_config((model or whole).config)  # An unknown key may turn RoPE on again.
        return _NO_ROPE
    check_understood(model)
    section = section_of(model, *layer)
    if section is None:
        return _NO_ROPE
    config, family, defaults = model
    kind = _type(section, family)
    keys.check_section(section)
    foremost = {"rope_theta": config["layer_rope_theta"]}
    if family == "phi3":
        name = "original_max_position_embeddings"
        foremost[name] = config.get(name)
    settings = Settings(foremost, section, config, defaults)

    dims = _rotated_size(settings, kind)
    if kind != "proportional":
        _check_share(settings, Settings(section, config), dims)
    if dims % 2:
        refuse(f"The rotated part of a head must be of even size, but the config gives {dims}")
    if dims == 0:
        return _NO_ROPE
    angles = TYPES[kind](settings, dims, settings.number(*keys.BASE), context_length)
    return {
        "dims": dims,
        **angles,
        "scale": angles.get("scale", 1.0) * _position_scale(settings, family, kind),
        "traditional": _is_adjacent(model, section, traditional),
        "start": _start(settings, family, dims),
        "axes": _axes(settings, family, dims // 2),
    }


def _refuse_to_choose(model: Model, found: dict[Layer, Arguments]) -> NoReturn:
    by_kind = {layer.kind: arguments for layer, arguments in found.items()}
    names = reasons_to_differ(model)
    cause = f" under {' and '.join(names)}" if names else ""
    if all(arguments == by_kind[layer.kind] for layer, arguments in found.items()):
        refuse(
            f"The layers rotate differently{cause}, "
            f"so layer_type must be one of {', '.join(by_kind)}"
        )
    refuse(f"Layers of one type rotate differently{cause}, so layer must give a layer's index")


def _optional_int(name: str, value: object, lowest: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(
            f"[Rotary.from_config] {name} must be an int, but got {type(value).__name__}."
        )
    if int(value) < lowest:
        refuse(f"{name} must be {'positive' if lowest else 'zero or more'}, but got {value}")
    return int(value)


def arguments_from_config(
    source: object,
    layer_type: object,
    layer: object,
    traditional: bool | None,
    context_length: object,
) -> Arguments:
    if layer_type is not None and not isinstance(layer_type, str):
        raise TypeError(
            f"[Rotary.from_config] layer_type must be a str, but got {type(layer_type).__name__}."
        )
    index = _optional_int("layer", layer, 0)
    length = _optional_int("context_length", context_length, 1)
    model = find_model(load(source))
    found = {
        chosen: _arguments(model, chosen, traditional, length)
        for chosen in chosen_layers(model, layer_type, index)
    }
    rotating = [own for own in found.values() if own["dims"]]
    if not rotating:
        return {**_NO_ROPE, "traditional": bool(traditional)}
    unrotated = [chosen for chosen, own in found.items() if not own["dims"]]
    is_whole_model = layer_type is None and index is None
    if any(own != rotating[0] for own in rotating) or (unrotated and not is_whole_model):
        _refuse_to_choose(model, found)
    if unrotated:
        refuse(
            f"{reason_not_to_rotate(model, unrotated[0])} leaves some layers without RoPE, so no "
            "one rotation is right for all; pass layer or layer_type"
        )
    return rotating[0]
