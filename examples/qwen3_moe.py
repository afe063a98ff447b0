"""Runs mlx-lm's Qwen3-MoE on the fused router and experts, and compares the logits with stock.

The model is small, random and in 4 bits, so that this runs anywhere.
`forward` takes a real one too.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_moe

from mlx_fused import add_rms_norm, moe


def forward(model: Any, tokens: mx.array) -> mx.array:
    """The logits of a few tokens, for a model whose every layer has experts."""
    x = model.model.embed_tokens(tokens)
    for layer in model.layers:
        block, norm = layer.mlp, layer.post_attention_layernorm
        attended = layer.self_attn(layer.input_layernorm(x), "causal")
        x, normed = add_rms_norm(attended, x, norm.weight, norm.eps)
        indices, weights = moe.route(
            block.gate(normed), block.top_k, normalize=block.norm_topk_prob
        )
        # Two launches: all three projections, the weighted sum and the residual.
        mlp = block.switch_mlp
        x = moe.experts(
            normed, indices, weights, mlp.gate_proj, mlp.up_proj, mlp.down_proj, residual=x
        )
    return model.lm_head(model.model.norm(x))


def small_model() -> Any:
    mx.random.seed(0)
    model = qwen3_moe.Model(
        qwen3_moe.ModelArgs(
            model_type="qwen3_moe",
            vocab_size=100,
            hidden_size=128,
            intermediate_size=64,
            num_hidden_layers=3,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=32,
            num_experts=8,
            num_experts_per_tok=4,
            moe_intermediate_size=64,
            decoder_sparse_step=1,
            mlp_only_layers=[],
            norm_topk_prob=True,
            rms_norm_eps=1e-6,
            rope_theta=1e6,
            max_position_embeddings=512,
            tie_word_embeddings=False,
        )
    )
    for layer in model.layers:
        layer.post_attention_layernorm.weight = mx.random.uniform(0.5, 1.5, (128,))
    nn.quantize(model, class_predicate=lambda path, _: path.endswith("_proj"))
    return model


def main() -> None:
    model, tokens = small_model(), mx.arange(24).reshape(2, 12)
    stock = model(tokens)
    difference = mx.abs(forward(model, tokens) - stock).max().item()
    print(f"Largest difference from the stock logits: {difference:.1e}")


if __name__ == "__main__":
    main()
