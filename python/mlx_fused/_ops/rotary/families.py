"""What a model family takes for granted, so that its configs do not say it.

A family is a model_type, less any "_text". The facts are those of transformers and mlx-lm.
"""

from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _table(*rows: tuple[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = {}
    for names, values in rows:
        for name in names.split():
            table.setdefault(name, {}).update(values)
    return table


# Other names for the same attention, and models whose text_config may leave out its model_type.
ALIASES = {
    alias: family
    for family, aliases in {
        "cohere2": "aya_vision cohere2_vision",
        "deepseek_v3": "joyai_llm_flash kimi_k2 kimi_k25 kimi_vl sarvam_mla",
        "exaone4": "exaone4_5",
        "gemma": "paligemma",
        "gemma3": "shieldgemma2 t5gemma2 t5gemma2_decoder",
        "gemma4": "diffusion_gemma gemma4_unified",
        "glm4v": "glm46v glmga",
        "mllama": "mllama_text_model",
        "modernbert": "modernbert-decoder",
        "persimmon": "fuyu",
        "phi3": "phi4_multimodal",
        "phixtral": "phi-msft",
        "qwen3_5": "prism_hadamard_qwen35",
        "step3p5": "step3p7",
    }.items()
    for alias in aliases.split()
}

_GEMMA_4 = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
}

# The values of keys that a config leaves out.
DEFAULTS = _table(
    ("afmoe codegen deepseek deepseek_v2 deepseek_v3 deepseek_v32", {"rope_theta": 1e4}),
    ("deepseek_v4 deepseek_v41 falcon gemma gemma2 glm glm4 gpt_neox gptj", {"rope_theta": 1e4}),
    ("granitemoehybrid hunyuan_v1_dense internlm2 internlm3 llama mimo", {"rope_theta": 1e4}),
    ("mistral nanbeige nanochat nemotron olmo olmo2 olmo_hybrid olmoe", {"rope_theta": 1e4}),
    ("openelm persimmon phi phi3 phixtral plamo plamo2 qwen qwen2", {"rope_theta": 1e4}),
    ("recurrent_gemma seed_oss stablelm starcoder2 zamba2", {"rope_theta": 1e4}),
    ("afm7", {"rope_theta": 5e4}),
    ("iquestloopcoder llama4 nemotron-nas", {"rope_theta": 5e5}),
    ("gear gemma3 gemma3n lfm2 lfm2_moe mixtral phi3small plamo3 talkie", {"rope_theta": 1e6}),
    ("minimax_m3_vl", {"rope_theta": 5e6}),
    ("bailing_moe_v3", {"rope_theta": 6e6}),
    ("gear gemma3 gemma3n plamo3", {"rope_local_base_freq": 1e4}),
    ("modernbert", {"global_rope_theta": 1.6e5, "local_rope_theta": 1e4}),
    ("dots3_note", {"swa_rope_theta": 5e4}),
    ("mimo_v2_flash", {"swa_rope_theta": 1e4}),
    ("deepseek_v4 deepseek_v41", {"compress_rope_theta": 1.6e5, "head_dim": 512}),
    ("gemma4", {"rope_parameters": _GEMMA_4}),
    # Sizes.
    ("llama mistral", {"hidden_size": 4096, "num_attention_heads": 32}),
    ("gpt_oss muse_spark neomme openai_privacy_filter param2moe sarvam_moe", {"head_dim": 64}),
    ("afmoe bailing_hybrid beam cohere2_moe cosmos3_edge cwm ernie4_5 flint", {"head_dim": 128}),
    ("glm glm4 helium higgs_audio_v2 hrm hy_v3 iquestcoder jetmoe kolibri1", {"head_dim": 128}),
    ("kolibri1_1 laguna lara_mini lfm3 llama4 mellum minicpm5_moe minimax_m2", {"head_dim": 128}),
    ("minimax_m3_vl ministral3 molmo2 molmo3 muse_glimmer paddleocr_vl plamo2", {"head_dim": 128}),
    ("plamo3 qwen qwen3 qwen3_vl seed_oss solar_open step3p5 talkie zaya", {"head_dim": 128}),
    ("cohere_asr_v2_decoder dia_decoder dia_encoder muse_glimmer_assistant", {"head_dim": 128}),
    ("pe_audio_encoder pe_audio_video_encoder pe_video_encoder", {"head_dim": 128}),
    ("qwen2_5_omni_talker qwen3_omni_moe_talker_code_predictor", {"head_dim": 128}),
    ("voxtral_realtime_encoder", {"head_dim": 64}),
    ("timesfm2_5", {"head_dim": 80}),
    ("mimo_v2_flash", {"head_dim": 192, "partial_rotary_factor": 0.334}),
    ("dory embedding_gemma2 gemma gemma2 gemma3 gemma3n gemma4 qwen3_5", {"head_dim": 256}),
    (
        "qwen3_5_moe qwen3_next qwen4 qwen4_exp qwen4_moe t5_gemma_module vaultgemma",
        {"head_dim": 256},
    ),
    ("embedding_gemma2 gemma4", {"global_head_dim": 512}),
    ("axk2 minicpm3", {"qk_rope_head_dim": 32}),
    ("axk1 bailing_hybrid bailing_moe_v3 deepseek_v2 deepseek_v3", {"qk_rope_head_dim": 64}),
    ("deepseek_v32 deepseek_v41 dots3_note glm4_moe_lite glm_moe_dsa", {"qk_rope_head_dim": 64}),
    ("hy_v4 hy_v4_vl longcat_flash mistral4 youtu youtu_llm", {"qk_rope_head_dim": 64}),
    ("phixtral", {"rotary_dim": 32}),
    ("codegen gptj", {"rotary_dim": 64}),
    ("deepseek_v4", {"partial_rotary_factor": 0.125}),
    ("gpt_neox qwen3_5 qwen3_5_moe qwen3_next stablelm", {"partial_rotary_factor": 0.25}),
    ("bailing_hybrid bamba glm glm4 glm4_moe glm4v_moe", {"partial_rotary_factor": 0.5}),
    ("minimax_m3_vl nemotron persimmon phi recurrent_gemma", {"partial_rotary_factor": 0.5}),
    ("glmasr_encoder", {"partial_rotary_factor": 0.5}),
    ("phi3", {"original_max_position_embeddings": 4096}),
    # Which layers rotate.
    ("llama4 smollm3", {"no_rope_layer_interval": 4}),
    ("cohere2_moe", {"prefix_dense_sliding_window_pattern": 1}),
    ("mllama", {"cross_attention_layers": list(range(3, 40, 5))}),
    ("olmo3", {"yarn_only_types": ["full_attention"]}),
    # M-RoPE.
    ("paddleocr_vl qwen2_5_omni qwen2_5_vl qwen2_vl", {"mrope_section": [16, 24, 24]}),
    ("qwen3_vl qwen3_vl_moe", {"mrope_section": [24, 20, 20]}),
    ("qwen3_5 qwen3_5_moe", {"mrope_section": [11, 11, 10]}),
    ("cosmos3_edge hy_v4_vl qwen3_5 qwen3_5_moe qwen3_omni_moe", {"mrope_interleaved": True}),
    ("qwen3_vl qwen3_vl_moe qwen4 qwen4_exp qwen4_moe", {"mrope_interleaved": True}),
)

# Their published weights pair adjacent features.
ADJACENT = _names(
    """afm7 axk1 axk2 bailing_hybrid bailing_moe_v3 blt blt_global_transformer blt_local_decoder
    blt_local_encoder blt_patcher codegen cohere cohere2 cohere2_moe deepseek_v2 deepseek_v3
    deepseek_v32 deepseek_v4 deepseek_v41 dots3_note ergo ernie4_5 ernie4_5_moe ernie4_5_vl_moe glm
    glm4 glm4_moe_lite glm4v glm_moe_dsa glm_ocr gptj helium hy_v4 hy_v4_vl lille-130m llama4
    longcat_flash longcat_flash_ngram mistral4 moonshine moonshine_streaming openai_privacy_filter
    pe_audio_encoder pe_audio_video_encoder pe_video_encoder youtu youtu_llm"""
)

BACKWARDS = _names("nanochat talkie")

# They rotate the end of the head. Their layers that compress keys have a base of their own.
COMPRESSED = _names("deepseek_v4 deepseek_v41")

# They have no RoPE unless a key turns it on, although some of their configs have a base.
UNROTATED = _names(
    """biogpt bloom ctrl falcon_mamba glm5_next gpt2 gpt_bigcode gpt_neo inkling inkling2 jamba
    kimi_k3 kimi_linear mamba mamba2 moshi_depth mpt nemotron_h openai-gpt opt rwkv rwkv7 xglm
    xlstm zamba zamba2"""
)

# Only their sliding layers rotate.
SLIDING_ONLY = _names(
    "afmoe beam cohere2 cohere2_moe ergo flint kolibri1_1 lara_mini muse_glimmer muse_spark"
)

# The same, but a model with no sliding window rotates in every layer.
SLIDING_ONLY_IF_WINDOWED = _names("exaone4 exaone_moe kolibri1")

# In other families, a linear_attention layer has no RoPE.
ROTATED_LINEAR_ATTENTION = _names("bailing_hybrid bailing_moe_linear")

# Without a RoPE section, transformers gives them that of one checkpoint, whatever their rope_theta.
NEEDS_SECTION = _names(
    """apertus1p5 cwm dory embedding_gemma2 higgs_audio_v2 lfm3 liquid_codec_decoder
    liquid_codec_encoder mellum ministral3 mistral4 moonshine_streaming neomme
    nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp openai_privacy_filter
    zaya"""
)

# They have an mrope_section, but deal the pairs out to the axes in a way of their own.
OTHER_MROPE = _names("cohere_compass ernie4_5_moe_vl ernie4_5_vl ernie4_5_vl_moe hunyuan_vl")

# Their configs look ordinary, but do not determine the rotation.
UNKNOWABLE = {
    "mistral_large4": "learns its frequencies",
    "qwen2_5_omni_dit": "rotates only its first head",
    **dict.fromkeys(("neucodec", "xcodec2"), "rotates by the index of the head"),
    **dict.fromkeys(
        ("dinov3_vit", "eomt_dinov3", "llama4_vision_model", "sapiens2"),
        "rotates by a patch's coordinates",
    ),
}
