"""Records what transformers computes for each config here, in rotations.json.

The tests read that file, so that they need no PyTorch. To write it again:
pip install torch transformers && python tests/references/record.py
"""

import copy
import importlib
import inspect
import json
from pathlib import Path

RECORD = Path(__file__).with_name("rotations.json")


def model(model_type, hidden, heads, **rest):
    return {"model_type": model_type, "hidden_size": hidden, "num_attention_heads": heads, **rest}


def yarn(factor, length, **rest):
    return {"factor": factor, "original_max_position_embeddings": length, **rest}


LLAMA_3 = yarn(8.0, 8192, rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
DEEPSEEK = yarn(40, 4096, type="yarn", beta_fast=32, beta_slow=1, mscale=1.0, mscale_all_dim=1.0)
PHI = {
    "short_factor": [1 + i / 50 for i in range(48)],
    "long_factor": [1 + i * i / 40 for i in range(48)],
}
LONG = {"max_position_embeddings": 131072}
GEMMA_3 = model("gemma3_text", 2560, 8, rope_scaling={"rope_type": "linear", "factor": 8.0})
GEMMA_4 = model("gemma4_text", 1536, 8, head_dim=256, global_head_dim=512, num_hidden_layers=2) | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    },
}
OLMO_3 = model("olmo3", 4096, 32, rope_theta=5e5, max_position_embeddings=65536) | {
    "rope_scaling": yarn(8.0, 8192, rope_type="yarn", attention_factor=1.25)
}
STEP = model("step3p5", 4096, 64, head_dim=128, num_hidden_layers=2, **LONG) | {
    "layer_types": ["full_attention", "sliding_attention"],
    "rope_theta": [5e6, 1e4],
    "partial_rotary_factors": [0.5, 1.0],
    "rope_scaling": LLAMA_3,
    "yarn_only_types": ["full_attention"],
}

# The settings of published models, in the forms that their configs have. With the layer type.
CONFIGS = {
    "Llama 2": (model("llama", 4096, 32, rope_scaling=None), None),
    "Llama 2, linear": (
        model("llama", 4096, 32, rope_scaling={"type": "linear", "factor": 4.0}),
        None,
    ),
    "Llama 3.1": (model("llama", 4096, 32, rope_theta=5e5, rope_scaling=LLAMA_3, **LONG), None),
    "Mistral": (model("mistral", 5120, 32, head_dim=128, rope_theta=1e6), None),
    "Ministral 3": (
        model("ministral3", 4096, 32, head_dim=128, max_position_embeddings=262144)
        | {"rope_parameters": DEEPSEEK | yarn(16.0, 16384, rope_type="yarn", rope_theta=1e6)},
        None,
    ),
    "Qwen2.5, YaRN": (
        model(
            "qwen2", 3584, 28, rope_theta=1e6, rope_scaling=yarn(4.0, 32768, type="yarn"), **LONG
        ),
        None,
    ),
    "Qwen3": (model("qwen3", 1024, 16, head_dim=128, rope_theta=1000000), None),
    "Qwen3-Next": (
        model("qwen3_next", 2048, 16, head_dim=256, partial_rotary_factor=0.25, rope_theta=1e7),
        None,
    ),
    "Qwen2-VL": (
        model(
            "qwen2_vl",
            3584,
            28,
            rope_theta=1e6,
            rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]},
        ),
        None,
    ),
    "Qwen3-VL": (
        {
            "model_type": "qwen3_vl",
            "text_config": model("qwen3_vl_text", 2560, 32, head_dim=128, rope_theta=5e6)
            | {
                "rope_scaling": {
                    "rope_type": "default",
                    "mrope_interleaved": True,
                    "mrope_section": [24, 20, 20],
                }
            },
        },
        None,
    ),
    "gpt-oss": (
        model("gpt_oss", 2880, 64, head_dim=64, rope_theta=150000, **LONG)
        | {"rope_scaling": yarn(32.0, 4096, rope_type="yarn", truncate=False)},
        None,
    ),
    "DeepSeek-V3": (
        model(
            "deepseek_v3",
            7168,
            128,
            qk_rope_head_dim=64,
            rope_theta=10000,
            rope_scaling=DEEPSEEK,
            max_position_embeddings=163840,
        ),
        None,
    ),
    "Gemma 2": (model("gemma2", 2304, 8, head_dim=256, rope_theta=1e4), None),
    "Gemma 3, global": ({"model_type": "gemma3", "text_config": GEMMA_3}, "full_attention"),
    "Gemma 3, local": ({"model_type": "gemma3", "text_config": GEMMA_3}, "sliding_attention"),
    "Gemma 4, global": (GEMMA_4, "full_attention"),
    "Gemma 4, local": (GEMMA_4, "sliding_attention"),
    "OLMo 3, global": (OLMO_3, "full_attention"),
    "OLMo 3, local": (OLMO_3, "sliding_attention"),
    "Phi-2": (model("phi", 2560, 32, partial_rotary_factor=0.4, rope_theta=1e4), None),
    "Phi-4-mini": (
        model("phi3", 3072, 24, partial_rotary_factor=0.75, rope_theta=1e4, **LONG)
        | {"original_max_position_embeddings": 4096, "rope_scaling": {"type": "longrope", **PHI}},
        None,
    ),
    "Pythia": (model("gpt_neox", 2560, 32, rotary_pct=0.25, rotary_emb_base=10000), None),
    "GLM-4": (model("glm4", 4096, 32, head_dim=128, rope_theta=1e4), None),
    "Command R": (model("cohere", 8192, 64, rope_theta=8e6), None),
    "Hunyuan": (
        model("hunyuan_v1_dense", 4096, 32, head_dim=128, rope_theta=1e4)
        | {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}},
        None,
    ),
    "ModernBERT, local": (
        model("modernbert", 768, 12, global_rope_theta=160000.0, local_rope_theta=1e4)
        | {"position_embedding_type": "absolute"},
        "sliding_attention",
    ),
    "DeepSeek-V3, split pairs": (model("deepseek_v3", 7168, 128, rope_interleave=False), None),
    "ERNIE 4.5": (model("ernie4_5", 1024, 16, rope_theta=5e5), None),
    "nanochat": (model("nanochat", 1280, 10), None),
    "Command R7B, local": (
        model("cohere2", 4096, 32, rope_theta=5e4, position_embedding_type="rope_gptj"),
        "sliding_attention",
    ),
    "Llama 4, chunked": (
        model("llama4_text", 5120, 40, rope_theta=5e5, num_hidden_layers=48, no_rope_layers=[]),
        "chunked_attention",
    ),
    "Step 3.5, global": (STEP, "full_attention"),
    "Step 3.5, local": (STEP, "sliding_attention"),
    "Phi-3, in its first form": (
        model("phi3", 3072, 32, rope_theta=1e4, original_max_position_embeddings=4096, **LONG)
        | {"rope_scaling": {"type": "yarn", **PHI}},
        None,
    ),
}


# The context_length that each is recorded for. The others are recorded for a long sequence.
CONTEXTS = {"Phi-4-mini, short": 4096, "Phi-4-mini, just too long": 4097}
CONFIGS |= dict.fromkeys(CONTEXTS, CONFIGS["Phi-4-mini"])


def modeling_of(config):
    return importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))


def embedding_of(config):
    members = vars(modeling_of(config))
    names = [name for name in members if name.endswith("RotaryEmbedding") and "Vision" not in name]
    return members[names[0]](config)


def rotated(config, x, angles):
    """x, [features, 1, 1, features], after the function that the model's attention calls."""
    module = modeling_of(config)
    if hasattr(module, "apply_rotary_emb"):
        return module.apply_rotary_emb(x, x, angles)[0]
    if getattr(config, "rope_interleave", False):
        return module.apply_rotary_pos_emb_interleave(x, x, *angles)[0]
    if config.model_type.startswith("gemma4"):
        return module.apply_rotary_pos_emb(x, *angles)
    return module.apply_rotary_pos_emb(x, x, *angles)[0]


def compute(config, layer_type, context):
    """Each pair's radians per position and axis, the gain, and whether pairs are adjacent."""
    import torch

    embedding, x = embedding_of(config), torch.zeros(1)
    is_typed = "layer_type" in inspect.signature(embedding.forward).parameters
    typed, prefix = ([layer_type], f"{layer_type}_") if is_typed else ([], "")
    features = torch.eye(2 * len(getattr(embedding, f"{prefix}inv_freq")))[:, None, None]
    axes, shape = None, (1, 1)
    if hasattr(embedding, "mrope_section"):
        # Token i has a position on axis i alone.
        sin = embedding(x, torch.eye(3, dtype=torch.long)[:, None], *typed)[1][0]
        axes, shape = sin.abs().argmax(0)[: sin.shape[-1] // 2].tolist(), (3, 1, 1)

    # At position 1, feature 0 has turned towards its partner, or away from it. Some models reorder
    # their output, so the partner is found by a product with the features at position 0.
    still, turned = (
        rotated(config, features, embedding(x, torch.full(shape, position), *typed)).flatten(1)
        for position in (0, 1)
    )
    overlaps = still[1:] @ turned[0]
    partner = overlaps.abs().argmax().item()
    direction = overlaps[partner].sign().item()

    if config.rope_parameters.get("rope_type") == "longrope":
        embedding(x, torch.tensor([[(context or config.max_position_embeddings) - 1]]))
    rates = getattr(embedding, f"{prefix}inv_freq").tolist()
    return {
        "rates": [float(f"{direction * rate:.8g}") for rate in rates],
        "gain": float(getattr(embedding, f"{prefix}attention_scaling")),
        "axes": axes,
        "adjacent": partner == 0,
    }


def main():
    import transformers

    lines = [f'"transformers": "{transformers.__version__}"']
    for name, (settings, layer_type) in CONFIGS.items():
        config = transformers.AutoConfig.for_model(**copy.deepcopy(settings)).get_text_config()
        lines.append(f'"{name}": {json.dumps(compute(config, layer_type, CONTEXTS.get(name)))}')
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
