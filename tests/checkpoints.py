"""The settings of published checkpoints of mlx-lm's architectures, and how to scale them down.

checkpoints.json has a line for each. Its name is mlx-lm's module, with a suffix such as "/maverick"
where a second checkpoint differs in its attention. `config` has the keys that mlx-lm or the
rotation reads, at full size. `source` says how far to trust them:

- "config.json in ...": that GitHub repository's copy of the file. A few copies are trimmed.
- "quoted in ...": another project's tests quote the file.
- "defaults of ...": a config class. It may differ from the checkpoint that its docstring names.
- "made up": no source was found.

`assumed` lists any keys that mlx-lm requires and the source lacks.
"""

import json
from pathlib import Path

CHECKPOINTS = json.loads(Path(__file__).with_suffix(".json").read_text())
LAYERS = 2  # The fewest.
HEADS = 4
WIDTH = 128
VOCABULARY = 100
WINDOW = 6


def each(value, names):
    return dict.fromkeys(names.split(), value)


# The largest value that each setting keeps, at any level of a config.
LIMITS = {
    **each(VOCABULARY, "vocab_size vocab_size_per_layer_input num_vocab"),
    **each(WINDOW, "sliding_window sliding_window_size attention_window_size window_size"),
    **each(WINDOW, "attention_chunk_size loop_window_size index_topk"),
    **each(2, "sparse_block_size sparse_topk_blocks candidate_block_size candidate_topk_blocks"),
    **each(64, "intermediate_size intermediate_size_mlp dense_intermediate_size n_inner"),
    **each(64, "ffn_hidden_size ff_intermediate_size block_ff_dim block_multiple_of"),
    **each(64, "moe_intermediate_size moe_hidden_size expert_ffn_hidden_size share_expert_dim"),
    **each(64, "shared_intermediate_size shared_expert_intermediate_size"),
    **each(64, "moe_shared_expert_intermediate_size routed_expert_hidden_size"),
    **each(64, "q_lora_rank o_lora_rank hidden_size_per_layer_input"),
    **each(1, "ffn_mult hidden_dim_scale_factor ngram_vocab_size_ratio"),
    **each(4, "num_experts n_routed_experts num_local_experts moe_num_experts zero_expert_num"),
    **each(2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"),
    **each(2, "n_group n_groups o_groups n_heads_in_group n_shared_head group_norm_size"),
    **each(1, "topk_group first_k_dense_replace num_dense_layers"),
    # Indexers, linear attention and state spaces.
    **each(4, "index_n_heads linear_num_key_heads linear_num_value_heads"),
    **each(4, "mamba_num_heads mamba_n_heads"),
    **each(32, "linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_d_head"),
    **each(32, "state_size ssm_state_size mamba_d_state"),
    **each(128, "mamba_d_ssm"),
}
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_transformer_layers")
WIDTHS = ("hidden_size", "n_embd", "d_model", "model_dim", "hidden_dim", "block_dim")
QUERY_HEADS = (
    *("num_attention_heads", "num_heads", "n_head", "n_heads", "num_query_heads"),
    *("num_attention_heads_per_layer", "num_swa_attention_heads", "swa_num_attention_heads"),
)
KV_HEADS = (
    *("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_n_heads", "num_attention_groups"),
    *("num_global_key_value_heads", "num_swa_key_value_heads", "swa_num_key_value_heads"),
)
HEAD_SIZES = ("head_dim", "qk_rope_head_dim", "hidden_size_per_head")

# Settings that name the kind of each layer, and those after which the kinds repeat.
KINDS = (
    *("layer_types", "_block_types", "hybrid_layer_pattern", "hybrid_override_pattern"),
    "no_rope_layers",
)
PERIODS = (
    *("sliding_window_pattern", "full_attention_interval", "layer_group_size"),
    *("no_rope_layer_interval", "attn_layer_period"),
)
# Depths that those settings do not reveal.
OWN_DEPTHS = {
    **each(4, "afm7 kimi_k3 kimi_linear llama4 minimax_m3_vl"),
    "gemma3": 6,
    "nemotron-nas": 7,
    "deepseek_v41": 25,
}

OWN_SETTINGS = {
    # Their heads must fill the width.
    **each({"hidden_size": HEADS * 128}, "bailing_moe_linear cohere2 exaone helium"),
    "phi": {"hidden_size": HEADS * 80},
    "deepseek_v41": {"engram_layer_ids": []},  # mlx-lm refuses a model that has any.
    "phi3small": {"vocab_size": 100_352},  # It masks tokens at fixed places near the end.
}


def architecture(name):
    return name.partition("/")[0]


def first(config, keys):
    return next((config[key] for key in keys if config.get(key)), None)


def depth(config):
    """The fewest leading layers that hold one of each kind."""
    kinds = [config[key] for key in KINDS if config.get(key)]
    periods = [config[key] for key in PERIODS if isinstance(config.get(key), int)]
    return max([LAYERS, *periods, *(own.index(kind) + 1 for own in kinds for kind in own)])


def shrunk(key, value, heads, layers, full_depth):
    """A setting of a model that had `heads` query heads, for one of `layers` layers."""
    if isinstance(value, dict):
        return {k: shrunk(k, v, heads, layers, full_depth) for k, v in value.items()}
    if key == "hybrid_override_pattern":
        return value[:layers]
    if isinstance(value, list):
        is_per_layer = len(value) >= full_depth and not key.endswith("_factor")
        items = value[:layers] if is_per_layer else value
        return [shrunk(key, item, heads, layers, full_depth) for item in items]
    if not value or isinstance(value, str):
        return value
    if key in QUERY_HEADS:
        return 2 * HEADS if value > heads else HEADS
    if key in KV_HEADS:
        return HEADS if value == heads else min(value, 2)
    return layers if key in DEPTHS else min(value, LIMITS.get(key, value))


def scaled_down(name):
    """The config of `name` with few heads, layers and experts, and heads of their real size."""
    whole = CHECKPOINTS[name]["config"]
    real = whole.get("text_config", whole)
    heads = first(real, QUERY_HEADS) or HEADS
    heads = heads[0] if isinstance(heads, list) else heads
    own = OWN_DEPTHS.get(architecture(name)) or depth(real)
    # Layers that share keys come last, and need one of each kind before them.
    shared = own if real.get("num_kv_shared_layers") else 0
    small = shrunk("", real, heads, own + shared, first(real, DEPTHS))
    if shared:
        small["num_kv_shared_layers"] = shared

    # Where no setting gives the size of a head, the width does.
    is_free = first(real, HEAD_SIZES) or not first(real, QUERY_HEADS)
    width = WIDTH if is_free else first(real, WIDTHS) // heads * HEADS
    small |= {key: width for key in WIDTHS if key in real}
    small |= OWN_SETTINGS.get(architecture(name), {})
    if real is whole:
        return small
    # Gemma takes its vocabulary from the outer config.
    return whole | {"text_config": small, "vocab_size": VOCABULARY}
