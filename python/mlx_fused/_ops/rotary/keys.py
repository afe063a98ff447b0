"""The keys that from_config knows. Any other that could change the rotation is refused by name."""

import re
from typing import NoReturn

from .settings import Config, refuse

# Each of these is a list of names for one thing.
SECTIONS = ("rope_parameters", "rope_scaling")
BASE = (
    *("rope_theta", "rotary_emb_base", "rope_embedding_base", "global_rope_theta"),
    "rope_freq_constant",
)
LOCAL_BASE = ("rope_local_base_freq", "local_rope_theta", "rope_local_theta", "swa_rope_theta")
SHARE = (
    *("partial_rotary_factor", "rotary_pct", "rope_pct"),
    *("rotary_percentage", "rotary_emb_fraction"),
)
ADJACENT = ("rope_interleave", "rope_interleaved", "rope_traditional", "rotary_emb_interleaved")
HALVES = ("is_neox_style", "rope_is_neox_style")
EMBEDDING = ("position_embedding_type", "position_embeddings_type", "positional_embedding_type")
ROTATING_LAYERS = ("no_rope_layers", "use_rope_layers")
UNROTATED_INTERVAL = ("no_rope_layer_interval", "nope_layer_interval")

# Lists with an entry for each layer.
PER_LAYER = (*ROTATING_LAYERS, "layer_rope_theta", "rope_theta", "partial_rotary_factors")

# The numbers that may be in the RoPE section or outside it, each with all of its names.
IN_EITHER_PLACE = (BASE, SHARE, ("rotary_dim",), ("qk_rope_head_dim",))

_ANYWHERE = {*ADJACENT, *HALVES, *(name for names in IN_EITHER_PLACE for name in names)}

_IN_CONFIG = {
    *_ANYWHERE,
    *SECTIONS,
    *LOCAL_BASE,
    *EMBEDDING,
    *PER_LAYER,
    *UNROTATED_INTERVAL,
    *("rope_scaling_layers", "yarn_only_types", "swa_qk_rope_head_dim", "rope_position_scale"),
    *("compress_rope_theta", "rope_style", "mla_use_nope", "use_dynamic_ntk"),
    # These leave the rotation of queries and keys as it is.
    *("use_mrope", "indexer_rope_interleave", "qk_nope_head_dim", "swa_qk_nope_head_dim"),
    *("alibi_bias_max", "rope_max_length"),
}

# A key of one type has no effect under another, in any library, so one set serves all types.
_IN_SECTION = {
    *_ANYWHERE,
    *("rope_type", "type", "rope_dim", "factor", "alpha", "low_freq_factor", "high_freq_factor"),
    *("original_max_position_embeddings", "max_position_embeddings"),
    *("beta_fast", "beta_slow", "truncate", "extrapolation_factor", "mscale", "mscale_all_dim"),
    *("attention_factor", "attn_factor", "apply_yarn_scaling", "apply_scale"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale"),
    *("mrope_section", "mrope_interleaved", "interleaved"),
    # The first matters only to dynamic YaRN. The second scales queries after the rotation.
    *("finetuned", "llama_4_scaling_beta"),
}

_WORDS = {"rope", "rotary", "nope", "yarn", "ntk", "alibi"}
# A key with one of these words adds something to plain RoPE, so it says nothing when it is off.
_EXTRAS = {
    *("nope", "yarn", "ntk", "alibi", "dynamic", "scale", "scaled", "scaling"),
    *("fused", "fusion", "precision", "interleave", "interleaved"),
}
_SWITCH = re.compile(
    r"((attn_use|use|apply|enable)_)?(mem_)?(rope|rotary)(_enabled|(_pos\w*)?_emb(eddings?)?)?"
)


def _words(key: object) -> set[str]:
    return set(re.findall("[a-z]+", str(key).lower()))


def speaks_of_rope(key: object) -> bool:
    return bool(_WORDS & _words(key))


def is_switch(key: object) -> bool:
    """Whether a key turns RoPE on or off, as use_rope and use_rotary_embedding do."""
    return _SWITCH.fullmatch(str(key)) is not None


def refuse_unknown(key: object, place: str = "") -> NoReturn:
    refuse(
        f"The config sets {key}{place}, whose effect on the rotation is not known here; "
        "remove it if it has none, or use Rotary(...) or Rotary.from_module"
    )


def check_config(config: Config) -> None:
    for key, value in config.items():
        is_off = value in (None, "", {}) or (not value and _EXTRAS & _words(key))
        unused = is_off or (key, value) == ("rotary_scaling_factor", 1)
        known = key in _IN_CONFIG or is_switch(key)
        if (speaks_of_rope(key) or value in ("nope", "alibi")) and not (known or unused):
            refuse_unknown(key)


def check_section(section: Config) -> None:
    for key, value in section.items():
        unused = value is None or (key == "use_fope" and not value) or str(key).startswith("_")
        if key not in _IN_SECTION and not unused:
            refuse_unknown(key, " in its RoPE section")
