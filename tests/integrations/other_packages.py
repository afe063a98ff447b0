"""Small models of mlx-vlm and mlx-audio, run by those packages' own generators.

test_other_packages.py runs this in an interpreter that can import them.
"""

import importlib
import itertools

import mlx.core as mx
from mlx.utils import tree_map

import architectures
from checkpoints import VOCABULARY
from helpers import distance, normal, primitives
from mlx_fused import accelerate

IMAGE = VOCABULARY - 1
VISION = {
    "model_type": "siglip_vision_model",
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "patch_size": 14,
    "image_size": 56,
}


def sampler():
    """The same tokens, whatever the last bits of the logits are."""
    tokens = itertools.count(3, 13)
    return lambda _: mx.array([next(tokens) % IMAGE], mx.uint32)


def logprobs(steps):
    return mx.stack([row.flatten() for _, row in steps])


def launches(model, cache):
    for length in (3, 1, 1):
        out = model(mx.ones((1, length), mx.int32), cache=cache)
        count = primitives(out := getattr(out, "logits", out)).count("RopeCache")
        mx.eval(out)
    return count


def compare(model, language_model, make_cache, generate):
    model.update(tree_map(lambda x: x + 0.1 * normal(*x.shape), model.parameters()))
    expected = generate()
    report = accelerate(model)
    cache = make_cache(model)
    return {
        "fused": report.fused,
        "skipped": report.skipped,
        "cache": type(cache[0]).__module__,
        "caches": len(cache),
        "launches": launches(language_model, cache),
        "difference": distance(generate(), expected) / mx.abs(expected).max().item(),
    }


def vlm_gemma3():
    """It has windows, which wrap here, and an image in its prompt."""
    from mlx_vlm.generate import generate_step
    from mlx_vlm.models import gemma3
    from mlx_vlm.models.cache import make_prompt_cache

    text = architectures.config("gemma3")["text_config"] | {"mm_tokens_per_image": 4}
    text, vision = gemma3.TextConfig.from_dict(text), gemma3.VisionConfig(**VISION)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": text.hidden_size}
    model = gemma3.Model(
        gemma3.ModelConfig(text, vision, "gemma3", image_token_index=IMAGE, **sizes)
    )
    prompt = mx.array([[5, *[IMAGE] * 4, 9, 2]])

    def generate():
        inputs = prompt, model, normal(1, 3, 56, 56), mx.ones_like(prompt)
        return logprobs(generate_step(*inputs, max_tokens=8, sampler=sampler()))

    language_model = model.language_model
    return compare(model, language_model, lambda _: make_prompt_cache(language_model), generate)


def vlm_language_model(package, name, **changes):
    """These rotate their queries after the cache update, and have layers that share keys."""
    module = importlib.import_module(f"mlx_vlm.models.{package}")
    settings = architectures.config(name)
    settings = settings.get("text_config", settings) | changes
    model = module.LanguageModel(module.TextConfig.from_dict(settings))

    def generate():
        cache, chunks = model.make_cache(), architectures.CHUNKS
        return mx.concatenate([model(x, cache=cache).logits for x in chunks], axis=1)

    return compare(model, model, lambda _: model.make_cache(), generate)


def vlm_gemma3n():
    return vlm_language_model("gemma3n", "gemma3n")


def vlm_gemma4():
    return vlm_language_model("gemma4", "gemma4")


def audio(model, **inputs):
    from mlx_audio.lm.generate import generate_step
    from mlx_audio.lm.models.cache import make_prompt_cache

    def generate():
        prompt = mx.array([5, 7, 9, 2])
        return logprobs(generate_step(prompt, model, max_tokens=8, sampler=sampler(), **inputs))

    return compare(model, model, make_prompt_cache, generate)


def audio_qwen3_asr():
    from mlx_audio.stt.models.qwen3_asr import config, qwen3_asr

    text = architectures.config("qwen3")
    encoder = {"encoder_layers": 1, "d_model": 32, "encoder_ffn_dim": 32, "output_dim": 32}
    encoder["downsample_hidden_size"] = 8
    model = qwen3_asr.Qwen3ASRModel(config.ModelConfig(encoder, text))
    return audio(model, input_embeddings=normal(4, text["hidden_size"]))


def audio_llama():
    """The backbone of Orpheus and Sesame. It has mlx-audio's own copy of Llama 3's RoPE."""
    from mlx_audio.lm.models import llama

    model = llama.Model(llama.ModelArgs.from_dict(architectures.config("llama")))
    return audio(model) | {"rope": type(model.layers[0].self_attn.rope).__module__}
