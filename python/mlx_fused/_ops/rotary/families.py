"""What a model family takes for granted, so that its configs may leave it out."""

from typing import Any


def _each(names: str, **defaults: Any) -> dict[str, dict[str, Any]]:
    return dict.fromkeys(names.split(), defaults)


_QWEN3_VL = {"mrope_section": [24, 20, 20], "mrope_interleaved": True, "head_dim": 128}
_QWEN3_5 = {"mrope_section": [11, 11, 10], "mrope_interleaved": True, "partial_rotary_factor": 0.25}

# By model_type, less any "_text". These are the defaults of the config classes in transformers.
DEFAULTS: dict[str, dict[str, Any]] = {
    **_each("llama mistral falcon gptj codegen olmo olmo2 phi3 qwen2 starcoder2", rope_theta=1e4),
    **_each("mixtral", rope_theta=1e6),
    **_each("gemma gemma2", rope_theta=1e4, head_dim=256),
    **_each("gemma3 gemma3n", rope_theta=1e6, rope_local_base_freq=1e4, head_dim=256),
    **_each("gemma4", head_dim=256, global_head_dim=512),
    **_each("gpt_neox stablelm", rope_theta=1e4, partial_rotary_factor=0.25),
    **_each("phi persimmon nemotron recurrent_gemma", rope_theta=1e4, partial_rotary_factor=0.5),
    **_each("glm glm4", rope_theta=1e4, partial_rotary_factor=0.5, head_dim=128),
    **_each("glm4_moe bamba", partial_rotary_factor=0.5),
    **_each("gpt_oss", head_dim=64),
    **_each("qwen3 ernie4_5 seed_oss llama4", head_dim=128),
    **_each("qwen3_next", partial_rotary_factor=0.25, head_dim=256),
    **_each("qwen2_vl qwen2_5_vl qwen2_5_omni paddleocr_vl", mrope_section=[16, 24, 24]),
    **_each("qwen3_vl qwen3_vl_moe", **_QWEN3_VL),
    **_each("qwen3_5 qwen3_5_moe", **_QWEN3_5),
    **_each(
        "qwen3_omni_moe qwen4 qwen4_exp qwen4_moe cosmos3_edge hy_v4_vl", mrope_interleaved=True
    ),
}

# rope_scaling applies to their full-attention layers alone.
SCALES_FULL_ATTENTION_ONLY = {"olmo3"}

# Their full-attention layers have no RoPE, if they have layers of another type.
UNROTATED_FULL_ATTENTION = {"afmoe", "cohere2", "exaone4", "exaone_moe", "llama4"}

# They have an mrope_section, but deal the pairs out to the axes in a way of their own.
OTHER_MROPE = {"ernie4_5_vl", "ernie4_5_vl_moe", "ernie4_5_moe_vl", "hunyuan_vl", "cohere_compass"}
