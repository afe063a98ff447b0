"""Finds the text model in a config, its family, and whether it has RoPE at all."""

from collections.abc import Mapping
from typing import NamedTuple

from . import families, keys
from .settings import DYNAMIC_NTK, Config, Settings, refuse

_TEXT_MODELS = ("thinker_config", "text_config", "llm_config", "language_config")
_ROTARY_EMBEDDINGS = ("rope", "rotary", "mrope", "yarn", "rope_gpt_neox", "rope_gptj")
_OTHER_EMBEDDINGS = (
    *("nope", "none", "absolute", "learned", "learned_absolute", "sine", "sinusoidal"),
    *("alibi", "relative", "relative_key", "relative_key_query"),
)


class Model(NamedTuple):
    config: Config
    family: str
    defaults: Config

    @property
    def settings(self) -> Settings:
        return Settings(self.config, self.defaults)


def _text_model(config: Config) -> Config:
    for key in _TEXT_MODELS:
        if isinstance(inner := config.get(key), Mapping):
            model_type = inner.get("model_type") or config.get("model_type")
            return _text_model({**inner, "model_type": model_type})
    return config


def _with_attention_keys(config: Config) -> Config:
    """DBRX and MPT keep their RoPE keys in attn_config."""
    inner = config.get("attn_config")
    if not isinstance(inner, Mapping):
        return config
    lifted = {k: v for k, v in inner.items() if keys.speaks_of_rope(k) and v is not None}
    for key, value in lifted.items():
        if config.get(key) not in (None, value):
            refuse(
                f"The config is ambiguous: {key} is {value!r} in attn_config, "
                f"but {config[key]!r} outside it"
            )
    return {**config, **lifted}


def _family(config: Config) -> str:
    name = str(config.get("model_type")).strip().lower().removesuffix("_text")
    # Two architectures share this model_type. Only the newer has convolutions.
    if name == "bailing_hybrid" and (
        "BailingMoeV3" in str(config.get("architectures"))
        or config.keys() & {"linear_conv_kernel_dim", "short_conv_kernel_size"}
    ):
        return "bailing_moe_v3"
    return families.ALIASES.get(name, name)


def find_model(source: Config) -> Model:
    config = _with_attention_keys(_text_model(source))
    family = _family(config)
    no_sizes = config.get("qk_rope_head_dim") == config.get("qk_nope_head_dim") == 0
    if no_sizes or not Settings(config).flag("use_mla", default=True):
        config = {**config, "qk_rope_head_dim": None}
        # Without MLA, DeepSeek has the attention of its first generation.
        family = "deepseek" if family in ("deepseek_v2", "deepseek_v3") else family
    defaults = dict(families.DEFAULTS.get(family, {}))
    # A key that is left out has the family's value. For these, a null does not.
    for key in config.keys() & {"rope_theta", "local_rope_theta", "rotary_dim", "head_dim"}:
        defaults.pop(key, None)
    if config.get("per_layer_config") is not None:
        defaults.pop("global_head_dim", None)
    return Model(config, family, defaults)


def _embedding_is_rotary(model: Model) -> bool | None:
    config, family, _ = model
    value = Settings(config).get(*keys.EMBEDDING)
    if value is None and family == "granitemoehybrid" and keys.EMBEDDING[0] in config:
        refuse(
            "The config is ambiguous: with a null position_embedding_type, "
            "granitemoehybrid has RoPE in mlx-lm and none in transformers"
        )
    # ModernBERT's configs say "absolute", which it never reads.
    if value is None or family == "modernbert":
        return None
    key = next(key for key in keys.EMBEDDING if config.get(key) is not None)
    kind = str(value).lower()
    if kind not in (known := _ROTARY_EMBEDDINGS + _OTHER_EMBEDDINGS):
        refuse(f"{key} must be one of {', '.join(known)}, but got {value!r}")
    # BERT's default survives in other configs too, so it does not outweigh a base.
    if kind == "absolute" and family != "esm" and any(map(config.get, keys.BASE + keys.SECTIONS)):
        refuse(f"The config is ambiguous: {key} is {value!r}, but it has RoPE settings")
    return kind in _ROTARY_EMBEDDINGS


def has_rope(model: Model) -> bool:
    config, family, _ = model
    settings = Settings(config)
    if settings.flag("alibi", "use_alibi") or str(settings.get(*keys.EMBEDDING)).lower() == "alibi":
        refuse("The config sets alibi, so the model has no RoPE; Rotary(0) rotates nothing")
    switches = [key for key, value in config.items() if keys.is_switch(key) and value is not None]
    embedding = next(filter(config.get, keys.EMBEDDING), None)
    votes = {_embedding_is_rotary(model): embedding} | {settings.flag(k): k for k in switches}
    if True in votes and False in votes:
        refuse(f"The config is ambiguous: {votes[True]} turns RoPE on, but {votes[False]} off")
    if False in votes or settings.flag("mla_use_nope"):
        return False
    if family == "olmo_hybrid":
        section = config.get("rope_parameters")
        holder = section if isinstance(section, Mapping) and "rope_theta" in section else config
        return holder.get("rope_theta", True) is not None
    return True in votes or family not in families.UNROTATED


def check_understood(model: Model) -> None:
    if reason := families.UNKNOWABLE.get(model.family):
        refuse(f"{model.family} {reason}, so its config does not determine the rotation")
    if model.settings.flag("use_dynamic_ntk"):
        refuse(DYNAMIC_NTK)
    keys.check_config(model.config)
