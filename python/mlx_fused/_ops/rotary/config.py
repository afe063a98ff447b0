"""Works out a model's rotation from its Hugging Face config, or says why it cannot."""

from collections.abc import Mapping
from typing import Any

from . import families
from .scaling import SYNONYMS, TYPES, Arguments
from .settings import DYNAMIC_NTK, Settings, load, refuse

Config = Mapping[str, Any]

_TEXT_MODELS = ("thinker_config", "text_config", "llm_config", "language_config")
_BASE = ("rope_theta", "rotary_emb_base", "rope_embedding_base", "global_rope_theta")
_LOCAL_BASE = ("rope_local_base_freq", "local_rope_theta", "rope_local_theta", "swa_rope_theta")
_SHARE = ("partial_rotary_factor", "rotary_pct", "rope_pct")

# Any other key that speaks of RoPE could change the rotation, so it is refused.
_UNDERSTOOD = {
    *_BASE,
    *_LOCAL_BASE,
    *_SHARE,
    *("rope_scaling", "rope_parameters", "rope_traditional", "rotary_dim", "qk_rope_head_dim"),
    # These say which layers or heads rotate, or how weights are stored.
    *("no_rope_layers", "no_rope_layer_interval", "use_rope", "rope", "rotary", "use_mrope"),
    *("rope_interleave", "rope_interleaved", "indexer_rope_interleave"),
}


def _text_model(config: Config) -> Config:
    for key in _TEXT_MODELS:
        if isinstance(inner := config.get(key), Mapping):
            return _text_model({"model_type": config.get("model_type"), **inner})
    return config


def _check_understood(config: Config, settings: Settings) -> None:
    if settings.flag("use_dynamic_ntk"):
        refuse(DYNAMIC_NTK)
    if settings.flag("alibi"):
        refuse("The config sets alibi, so the model has no RoPE; Rotary(0) rotates nothing")
    for key, value in config.items():
        # A base for each layer says only which layers rotate, if the others have zero.
        if key == "layer_rope_theta" and value:
            bases = {0, Settings(_parameters(config), config).get(*_BASE)}
            value = set(settings.numbers(key)) - bases
        words = str(key).split("_")
        if ("rope" in words or "rotary" in words) and key not in _UNDERSTOOD and value:
            refuse(
                f"The config sets {key}, whose effect on the rotation is not known here; "
                "remove it if it has none, or use Rotary(...) or Rotary.from_module"
            )


def _parameters(config: Config) -> Config:
    """The RoPE section, under its old name or its new one."""
    merged: dict[str, Any] = {}
    for key in ("rope_parameters", "rope_scaling"):
        section = config.get(key) or {}
        if not isinstance(section, Mapping):
            refuse(f"{key} must be an object, but got {section!r}")
        for name, value in section.items():
            if value is not None and merged.setdefault(name, value) != value:
                refuse(
                    f"The config is ambiguous: {name} is {merged[name]!r} in rope_parameters, "
                    f"but {value!r} in rope_scaling"
                )
    for name in ("rope_theta", "partial_rotary_factor"):
        if None not in (merged.get(name), config.get(name)) and merged[name] != config[name]:
            refuse(
                f"The config is ambiguous: {name} is {merged[name]!r} in its RoPE section, "
                f"but {config[name]!r} outside it"
            )
    return merged


def _by_layer_type(config: Config, settings: Settings, family: str) -> dict[str, Config] | None:
    """Each layer type's RoPE section, if they have their own."""
    parameters = _parameters(config)
    nested = {name: value for name, value in parameters.items() if isinstance(value, Mapping)}
    if nested:
        if flat := parameters.keys() - nested.keys():
            refuse(
                f"The config is ambiguous: it has RoPE settings for {', '.join(nested)}, "
                f"but also {', '.join(sorted(flat))} for no layer type"
            )
        return dict(nested)
    if settings.get(*_LOCAL_BASE) is not None:
        local = {"rope_theta": settings.number(*_LOCAL_BASE)}
        return {"full_attention": parameters, "sliding_attention": local}
    if family in families.SCALES_FULL_ATTENTION_ONLY:
        base = {key: value for key, value in parameters.items() if key in _BASE}
        return {"full_attention": parameters, "sliding_attention": base}
    return None


def _head_size(settings: Settings, layer_type: str | None) -> int:
    kinds = settings.get("layer_types") or []
    own = {
        overrides["head_dim"]
        for index, overrides in (settings.get("per_layer_config") or {}).items()
        if "head_dim" in overrides and layer_type in (None, *kinds[int(index) : int(index) + 1])
    }
    if len(own) > 1 or (own and layer_type is None):
        refuse("The config is ambiguous: per_layer_config gives these layers several head sizes")
    if own:
        return Settings({"head_dim": own.pop()}).integer("head_dim")
    special = {"full_attention": "global_head_dim", "sliding_attention": "swa_head_dim"}
    usual = ("head_dim", "attention_head_dim", "kv_channels")
    for name in (special.get(layer_type or "", "head_dim"), *usual):
        if settings.get(name) is not None:
            return settings.integer(name)
    hidden = settings.integer("hidden_size", "n_embd", "d_model")
    heads = settings.integer("num_attention_heads", "n_head", "n_heads")
    if hidden % heads:
        refuse(
            f"The config must give head_dim, since {heads} heads do not divide a width of {hidden}"
        )
    return hidden // heads


def _rotated_size(settings: Settings, kind: str, layer_type: str | None) -> int:
    # MLA rotates a tensor of its own.
    for name in ("qk_rope_head_dim", "rotary_dim"):
        if settings.get(name) is not None:
            return settings.integer(name, zero=True)
    share = settings.number(*_SHARE, default=1.0, zero=True)
    if share > 1:
        refuse(f"partial_rotary_factor must be at most 1, but got {share}")
    return int(_head_size(settings, layer_type) * (1 if kind == "proportional" else share))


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


def _type(section: Config) -> str:
    names = {key: section.get(key) for key in ("rope_type", "type")}
    kind = Settings({k: SYNONYMS.get(str(v), v) for k, v in names.items()}).get(*names)
    if kind is None and section.keys() & {"factor", "long_factor"}:
        refuse(f"The config is ambiguous: {dict(section)} has a factor but no rope_type")
    if kind is not None and str(kind) not in TYPES:
        refuse(f"rope_type must be one of {', '.join([*TYPES, *SYNONYMS])}, but got {kind!r}")
    return str(kind or "default")


def _arguments(config: Config, family: str, section: Config, layer_type: str | None) -> Arguments:
    # A base that is left out is the family's, but one that is null is a mistake.
    defaults = dict(families.DEFAULTS.get(family, {}))
    if "rope_theta" in config:
        defaults.pop("rope_theta", None)
    settings = Settings(section, config, defaults)
    kind = _type(section)
    dims = _rotated_size(settings, kind, layer_type)
    if dims % 2:
        refuse(f"The rotated part of a head must be of even size, but the config gives {dims}")
    if dims == 0:
        return {"dims": 0}
    return {
        "dims": dims,
        **TYPES[kind](settings, dims, settings.number(*_BASE)),
        "axes": _axes(settings, family, dims // 2),
    }


def _for_layer_type(config: Config, layer_type: str | None) -> Arguments:
    family = str(config.get("model_type")).removesuffix("_text")
    settings = Settings(config, families.DEFAULTS.get(family, {}))
    _check_understood(config, settings)
    sections = _by_layer_type(config, settings, family)
    kinds = list(sections or dict.fromkeys(config.get("layer_types") or []))
    if layer_type is not None and kinds and layer_type not in kinds:
        refuse(f"layer_type must be one of {', '.join(kinds)}, but got {layer_type!r}")

    if sections is None:
        mixed = len(kinds) > 1 or config.get("sliding_window") or family == "llama4"
        if layer_type == "full_attention" and family in families.UNROTATED_FULL_ATTENTION and mixed:
            return {"dims": 0}
        return _arguments(config, family, _parameters(config), layer_type)

    chosen = [layer_type] if layer_type else kinds
    first, *others = (_arguments(config, family, sections[kind], kind) for kind in chosen)
    if any(other != first for other in others):
        refuse(f"The layers rotate differently, so layer_type must be one of {', '.join(kinds)}")
    return first


def arguments_from_config(source: object, layer_type: str | None, traditional: bool) -> Arguments:
    if layer_type is not None and not isinstance(layer_type, str):
        raise TypeError(
            f"[Rotary.from_config] layer_type must be a str, but got {type(layer_type).__name__}."
        )
    config = _text_model(load(source))
    return {
        **_for_layer_type(config, layer_type),
        "traditional": traditional or Settings(config).flag("rope_traditional"),
    }
