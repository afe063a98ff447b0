"""Models of real sizes with random weights: dense ones in bfloat16, and others in 4 bits."""

import copy
import importlib
import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

KV_HEADS = 8

_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads vocab_size"
DENSE = {
    "Qwen3-0.6B": ("qwen3", (1024, 3072, 28, 16, 151_936)),
    "Llama-3.2-1B": ("llama", (2048, 8192, 16, 32, 128_256)),
    "Llama-3-8B": ("llama", (4096, 14_336, 32, 32, 128_256)),
}

# With their entries in the tests' list of published configs.
QUANTIZED = {
    "Qwen3-8B": "qwen3",
    "Qwen3-30B-A3B": "qwen3_moe",
    "Qwen3.5-27B": "qwen3_5",
    "Qwen3.5-35B-A3B": "qwen3_5_moe",
    "GLM-4.7-Flash": "glm4_moe_lite",
    "gpt-oss-20b": "gpt_oss",
    "Gemma-4-26B-A4B": "gemma4_text",
}
_CHECKPOINTS = json.loads((Path(__file__).parents[1] / "tests/checkpoints.json").read_text())


def _config(name: str) -> dict[str, Any]:
    if name in QUANTIZED:
        return copy.deepcopy(_CHECKPOINTS[QUANTIZED[name]]["config"])
    architecture, sizes = DENSE[name]
    return dict(zip(_SIZES.split(), sizes, strict=True)) | {
        "model_type": architecture,
        "num_key_value_heads": KV_HEADS,
        "head_dim": 64 if name == "Llama-3.2-1B" else 128,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 65_536,
        "tie_word_embeddings": name != "Llama-3-8B",
    }


def _quantize(model: Any) -> None:
    """As mlx-lm converts it. gpt-oss is published with its experts in mxfp4."""
    predicate = getattr(model, "quant_predicate", None) or (lambda *_: True)

    def options(path: str, layer: Any) -> Any:
        if model.model_type == "gpt_oss" and ".experts." in path:
            return {"group_size": 32, "bits": 4, "mode": "mxfp4"}
        return predicate(path, layer)

    nn.quantize(
        model, 64, 4, class_predicate=lambda p, m: hasattr(m, "to_quantized") and options(p, m)
    )


def lazy_model(name: str, layers: int | None = None, **changes: Any) -> Any:
    config = _config(name)
    text = config.get("text_config", config)
    text |= changes
    if layers:
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:layers]
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    if name in QUANTIZED:
        _quantize(model)
    return model.eval()


def build(name: str, layers: int | None = None, **changes: Any) -> Any:
    model = lazy_model(name, layers, **changes)
    for part in (*model.layers, model):  # So that only one layer is ever unquantized.
        mx.eval(part.parameters())
    mx.clear_cache()
    return model
