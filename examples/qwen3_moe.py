"""Runs mlx-lm's Qwen3-MoE with the fused epilogue, and compares its logits with the stock ones.

The model is small and random, so that this runs anywhere. `forward` takes a real one too.
"""

from typing import Any

import mlx.core as mx
from mlx_lm.models import qwen3_moe

from mlx_fused import moe


class SiluMul:
    """An activation for mlx-lm's SwitchGLU, which passes `up` first."""

    def __call__(self, up: mx.array, gate: mx.array) -> mx.array:
        return moe.silu_mul(gate, up)


def route(block: Any, x: mx.array) -> tuple[mx.array, mx.array]:
    """Each token's experts, and their weights."""
    scores = mx.softmax(block.gate(x), axis=-1, precise=True)
    chosen = mx.argpartition(-scores, block.top_k - 1, axis=-1)[..., : block.top_k]
    weights = mx.take_along_axis(scores, chosen, axis=-1)
    return chosen, weights / weights.sum(-1, keepdims=True) if block.norm_topk_prob else weights


def forward(model: Any, tokens: mx.array) -> mx.array:
    """The logits of a model whose every layer has experts."""
    layers = model.layers
    norms = [layer.input_layernorm for layer in layers] + [model.model.norm]
    residual = model.model.embed_tokens(tokens)
    normed = norms[0](residual)
    for layer, next_norm in zip(layers, norms[1:], strict=True):
        residual = residual + layer.self_attn(normed, "causal")
        x = layer.post_attention_layernorm(residual)
        chosen, weights = route(layer.mlp, x)
        layer.mlp.switch_mlp.activation = SiluMul()
        # One launch: weigh, sum, add the residual, and normalise for the next layer.
        residual, normed = moe.weighted_sum_rms_norm(
            layer.mlp.switch_mlp(x, chosen), weights, residual, next_norm.weight, next_norm.eps
        )
    return model.lm_head(normed)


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
            moe_intermediate_size=48,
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
        layer.input_layernorm.weight = mx.random.uniform(0.5, 1.5, (128,))
    return model


def main() -> None:
    model, tokens = small_model(), mx.arange(24).reshape(2, 12)
    stock = model(tokens)
    difference = mx.abs(forward(model, tokens) - stock).max().item()
    print(f"Largest difference from the stock logits: {difference:.1e}")


if __name__ == "__main__":
    main()
