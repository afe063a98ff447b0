"""Builds mlx-lm's architectures with small random weights, and checks accelerate on each.

Run it to check them all and write the table in docs/models.md, or name some to check only those.
"""

import copy
import importlib
import pkgutil
import sys
from dataclasses import dataclass

import mlx.core as mx
import mlx_lm.models
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache

import mlx_fused
from helpers import distance, primitives
from toolchain import ROOT

LAYERS = 2
TOLERANCE = 1e-4
EVALUATES_MIDWAY = ("dbrx",)
MIXED = ["sliding_attention", "full_attention"]


def each(value, names):
    return dict.fromkeys(names.split(), value)


# Every name that the architectures have for each size. Each takes those that it knows.
SETTINGS = {
    **each(128, "hidden_size n_embd d_model model_dim hidden_dim block_dim dim_model_base"),
    **each(LAYERS, "num_hidden_layers num_layers n_layer n_layers num_transformer_layers"),
    **each(4, "num_attention_heads num_heads n_head n_heads swa_num_attention_heads index_n_heads"),
    **each(2, "num_key_value_heads num_kv_heads n_kv_heads swa_num_key_value_heads"),
    **each(2, "num_attention_groups num_global_key_value_heads"),
    **each(32, "head_dim v_head_dim swa_head_dim swa_v_head_dim index_head_dim global_head_dim"),
    **each(16, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    **each(32, "kv_lora_rank q_lora_rank"),
    **each(64, "intermediate_size moe_intermediate_size n_inner ffn_hidden_size block_ff_dim"),
    **each(64, "expert_ffn_hidden_size shared_expert_intermediate_size intermediate_size_mlp"),
    **each(64, "shared_intermediate_size ff_intermediate_size moe_shared_expert_intermediate_size"),
    **each(4, "num_experts n_routed_experts num_local_experts moe_num_experts"),
    **each(2, "num_experts_per_tok moe_topk moe_top_k moe_k num_experts_per_token top_k_experts"),
    **each(1, "n_shared_experts num_shared_experts num_shared_expert first_k_dense_replace"),
    **each(1, "n_group topk_group n_groups decoder_sparse_step moe_layer_freq num_dense_layers"),
    **each(1, "zero_expert_num group_norm_size block_multiple_of cla_share_factor"),
    **each(100, "vocab_size vocab_size_per_layer_input"),
    **each(512, "max_position_embeddings n_positions n_ctx model_max_length"),
    **each(4, "index_topk"),
    **each(6, "sliding_window sliding_window_size attention_window_size"),
    **each(2, "sliding_window_pattern layer_group_size full_attention_interval"),
    **each(1e-5, "rms_norm_eps layer_norm_epsilon norm_eps layer_norm_eps layernorm_epsilon"),
    **each(1e4, "rope_theta rotary_emb_base swa_rope_theta"),
    **each(0.5, "partial_rotary_factor rotary_pct attention_multiplier"),
    **each(1.0, "routed_scaling_factor logits_scaling embedding_multiplier residual_multiplier"),
    **each(1.0, "scale_depth scale_emb block_ffn_dim_multiplier"),
    **each(True, "tie_word_embeddings norm_topk_prob use_qk_norm qk_norm use_expert_bias"),
    **each(False, "attention_bias use_bias mlp_bias conv_bias use_conv_bias use_qkv_bias"),
    **each(False, "mla_scale_q_lora mla_scale_kv_lora block_auto_adjust_ff_dim mamba_proj_bias"),
    **each(False, "post_norm use_cla use_mixed_mlp_moe linear_allow_neg_eigval"),
    **each(False, "add_swa_attention_sink_bias add_full_attention_sink_bias"),
    **each(4, "conv_kernel conv_L_cache linear_conv_kernel_dim mamba_d_conv conv1d_width"),
    **each(4, "linear_num_key_heads linear_num_value_heads mamba_num_heads mamba_n_heads"),
    **each(32, "linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_d_head"),
    **each(32, "state_size ssm_state_size mamba_d_state time_step_rank"),
    **each(0, "num_kv_shared_layers num_kv_reuse_layers"),
    "layer_types": MIXED,
    "mlp_only_layers": [],
    "rope_scaling": None,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "hidden_act": "silu",
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "time_step_limit": (0.0, 100.0),
}

PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

# What an architecture needs to be different.
OWN_SETTINGS = {
    **each(PLAIN_ROPE, "glm_moe_dsa"),
    **each({"rope_scaling": YARN}, "deepseek_v2"),
    **each(
        {"rope_parameters": YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1}},
        "ministral3 mistral4",
    ),
    **each({"rope_parameters": dict.fromkeys(MIXED, PLAIN_ROPE["rope_parameters"])}, "mellum"),
    **each(
        {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}, "longcat_flash longcat_flash_ngram"
    ),
    **each({"sliding_window_pattern": "LG", "is_moe_layer": [False, True]}, "exaone4 exaone_moe"),
    **each({"layer_types": ["mamba", "attention"], "mamba_n_groups": 1}, "granitemoehybrid"),
    "baichuan_m1": {"sliding_window_layers": [0], "conv_window": 2, "tie_word_embeddings": False},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4},
    },
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n": {
        **each(2, "altup_num_inputs altup_coef_clip"),
        **each(16, "hidden_size_per_layer_input laurel_rank"),
        "rope_local_base_freq": 1e3,
        "final_logit_softcapping": 30.0,
        "activation_sparsity_pattern": [0.0] * LAYERS,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
    },
    "hunyuan": {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}},
    "jamba": {
        **each(2, "attn_layer_period expert_layer_period mamba_expand"),
        **each(1, "attn_layer_offset expert_layer_offset"),
    },
    "lille-130m": {"block_size": 512},
    "llama4": {
        "attention_chunk_size": 64,
        "interleave_moe_layer_step": 1,
        "num_hidden_layers": 4,
        "num_experts_per_tok": 1,
        "use_qk_norm": False,
    },
    "llama4_text": {"no_rope_layers": [1, 0], "use_qk_norm": False},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1]},
    "minicpm3": {
        "rope_scaling": {"original_max_position_embeddings": 128},
        "num_key_value_heads": 4,
    },
    "minimax_m3_vl": {"moe_layer_freq": [0, 1]},
    "nemotron-nas": {
        "block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}}] * LAYERS
    },
    "nemotron_h": {"layer_types": None, "hybrid_override_pattern": ["M", "*"]},
    "openelm": {
        "ffn_dim_divisor": 8,
        "num_query_heads": [4, 4],
        "num_kv_heads": [2, 2],
        "ffn_multipliers": [1.0, 1.0],
    },
    "phi3small": {"dense_attention_every_n_layers": 1, "gegelu_limit": 20.0, "vocab_size": 100_352},
    "plamo": {"n_shared_head": 2},
    "qwen": {"kv_channels": 32, "num_key_value_heads": 4},
    "recurrent_gemma": {
        "logits_soft_cap": 30.0,
        "block_types": ["recurrent", "attention"],
        "num_key_value_heads": 1,
    },
    "rwkv7": each(16, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
}


def names():
    found = []
    for module in pkgutil.iter_modules(mlx_lm.models.__path__):
        try:
            members = vars(importlib.import_module(f"mlx_lm.models.{module.name}"))
        except (ImportError, SystemExit):  # It needs a package of its own.
            continue
        if "Model" in members and "ModelArgs" in members:
            found.append(module.name)
    return found


def config(name, **changes):
    settings = SETTINGS | {"model_type": name} | OWN_SETTINGS.get(name, {}) | changes
    return copy.deepcopy({"text_config": settings} | settings)


def build(name, **changes):
    module = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config(name, **changes)))

    # Norm weights start as ones and some others as zeros, which would hide a mistake with either.
    def shaken(x):
        is_flat = mx.issubdtype(x.dtype, mx.floating) and x.size and x.min() == x.max()
        return x + 0.2 * mx.random.normal(x.shape, x.dtype) if is_flat else x

    model.update(tree_map(shaken, model.parameters()))
    model.eval()
    mx.eval(model.parameters())
    return model


def decode(model):
    """The logits of a prompt, steps that wrap a sliding window, a chunk and a step, as one array.

    Also the number of fused launches in the graph of the fourth step.
    """
    cache, logits, launches = make_prompt_cache(model), [], 0
    for step, length in enumerate((3, 1, 1, 1, 1, 1, 2, 1)):
        logits.append(model((mx.arange(length)[None] * 7 + step * 11) % 100, cache=cache))
        if step == 4:
            launches = primitives(logits[-1]).count("RopeCache")
        mx.eval(logits[-1], [layer.state for layer in cache])
    # Some models rule tokens out with -inf.
    logits = mx.concatenate(logits, axis=1)
    return mx.where(mx.isinf(logits), 0, logits), launches


@dataclass
class Outcome:
    report: object
    launches: int
    difference: float  # The largest, as a share of the largest logit.

    def is_right(self):
        return self.difference < TOLERANCE and self.launches == len(self.report.fused)


def check(model):
    expected, _ = decode(model)
    report = mlx_fused.accelerate(model)
    got, launches = decode(model)
    return Outcome(report, launches, distance(got, expected) / mx.abs(expected).max().item())


def write_table(rows):
    path, marker = ROOT / "docs/models.md", "<!-- tests/architectures.py writes the rest. -->\n"
    lines = [
        f"\nWith mlx-lm {mlx_lm.__version__}:\n",
        "| outcome | count | architectures |",
        "| --- | --- | --- |",
        *(f"| {text} | {len(own)} | {', '.join(own)} |" for text, own in sorted(rows.items())),
    ]
    path.write_text(path.read_text().partition(marker)[0] + marker + "\n".join(lines) + "\n")


def main(chosen):
    rows, wrong = {}, []
    for name in chosen or names():
        try:
            model = build(name)
            decode(model)
        except Exception as error:
            print(f"{name}: not built: {error!r}"[:200])
            rows.setdefault("Not tried: the small settings do not build it", []).append(name)
            continue
        outcome = check(model)
        reasons = "; ".join(sorted(set(outcome.report.skipped.values())))
        print(f"{name}: {outcome.launches} fused, off by {outcome.difference:.0e} {reasons}")
        hidden = name in EVALUATES_MIDWAY and outcome.difference < TOLERANCE
        wrong += [] if outcome.is_right() or hidden else [name]
        if hidden:
            text = "Fused, but evaluates midway, so its graph cannot show it"
        elif outcome.launches:
            text = "Fused, but for some layers" if reasons else "Fused"
        else:
            text = f"Runs stock: {reasons or 'it has no attention module'}"
        rows.setdefault(text, []).append(name)
    if wrong:
        sys.exit(f"Wrong logits, or a report that the graph does not bear out: {wrong}")
    if not chosen:
        write_table(rows)


if __name__ == "__main__":
    main(sys.argv[1:])
