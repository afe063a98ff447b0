"""Serves requests through SGLang's own MlxModelRunner, in an interpreter that a test starts.

Nothing imports SGLang until import_runner() is called, so that a test chooses the order.
"""

import json
import os
import sys
import warnings
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import count
from pathlib import Path
from unittest.mock import MagicMock, patch

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map_with_path

import mlx_fused
from helpers import primitives
from versions import OLD_MLX_LM

SWITCH = "SGLANG_MLX_USE_CUSTOM_ROPE"
BACK_END = "sglang.srt.hardware_backend.mlx"
SLOTS = 160
UNUSED = """
aiohttp requests zmq zmq.asyncio zmq.auth zmq.auth.thread
torchvision torchvision.io torchvision.transforms torchvision.transforms.functional
"""

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 200,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "max_position_embeddings": 16,
    "tie_word_embeddings": False,
}
MODELS = {
    "llama": {},
    "layer without RoPE": {"model_type": "smollm3", "no_rope_layers": [1, 0, 1]},
    "layer with another base": {},
    "dynamic NTK": {"rope_scaling": {"type": "dynamic", "factor": 8.0}},
    "linear scaling": {"rope_scaling": {"type": "linear", "factor": 8.0}},
    "pool of another dtype": {},
    "sliding window": {
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "sliding_window": 8,
    },
    "radix cache off": {},
}
if OLD_MLX_LM:
    del MODELS["dynamic NTK"]


def import_runner():
    """SGLang imports Triton and the modules of UNUSED on the way, but its runner calls none."""
    import torch

    torch.cuda.is_available = lambda: False  # Or SGLang would import its CUDA kernels.
    mx.set_default_device(mx.cpu)
    import_module("mlx_lm")  # First, or transformers would take the stand-ins for real packages.
    for name in UNUSED.split():
        sys.modules.setdefault(name, MagicMock(__spec__=ModuleSpec(name, None), __path__=[]))
    from sglang import _platform_stubs

    # SGLang has its own stand-in for Triton, which it installs only when it sees a Mac.
    with (
        patch.object(_platform_stubs, "sys", wraps=sys) as system,
        patch.object(_platform_stubs.platform, "machine", lambda: "arm64"),
        patch.object(torch.backends.mps, "is_available", lambda: True),
    ):
        system.configure_mock(platform="darwin", modules=sys.modules, meta_path=sys.meta_path)
        _platform_stubs.install_platform_stubs()
    return import_module(f"{BACK_END}.model_runner").MlxModelRunner


def save_model(name, folder):
    from tokenizers import Tokenizer, models

    config = LLAMA | MODELS[name]
    architecture = import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(1)
    model = architecture.Model(architecture.ModelArgs.from_dict(config))

    def adjust(path, weight):
        if name == "pool of another dtype" and "k_proj" in path:
            weight = weight.astype(mx.float16)  # SGLang gives the pool this weight's dtype.
        # With the initial weights, attention is too even for a wrong key to change a token.
        return 4 * weight if "self_attn" in path else weight

    model.update(tree_map_with_path(adjust, model.parameters()))
    folder.mkdir()
    model.save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.WordLevel({"?": 0}, "?")).save(str(folder / "tokenizer.json"))
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "?"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))


@dataclass
class Request:
    row: int
    slots: list
    tokens: list


class Server:
    """Does the scheduler's part: it gives out rows and slots, and orders the steps."""

    def __init__(self, root, model="llama"):
        runner = import_runner()
        from sglang.srt.mem_cache.memory_pool import ReqToTokenPool

        folder = Path(root, model)
        if not folder.exists():
            save_model(model, folder)
        options = {"disable_radix_cache": True} if model == "radix cache off" else {}
        self.runner = runner(str(folder), pool_size=SLOTS, **options)
        if model == "layer with another base":
            self.runner.model.layers[2].self_attn._inner.rope.base = 50.0
        self.table = ReqToTokenPool(2, 64, "cpu", False)
        self.runner.init_cache_pools(self.table)
        # mlx-lm's dynamic NTK takes one offset, so SGLang cannot batch such a model.
        self.can_batch = model != "dynamic NTK"
        self.free_slots, self.requests, self.kernels_in_a_step = count(1), {}, set()

    def allocate(self, request, tokens):
        for _ in range(tokens):
            request.slots.append(next(self.free_slots))
        for position, slot in enumerate(request.slots):
            self.table.req_to_token[request.row, position] = slot

    def prefill(self, name, prompt, cached=()):
        request = self.requests[name] = Request(*self.table.alloc_rows(1), [*cached], prompt)
        hit = len(cached)
        self.allocate(request, len(prompt) - hit)
        slots = request.slots[:hit], request.slots[hit:]
        request.tokens.append(self.runner.prefill(name, prompt[hit:], prompt, *slots, request.row))

    def decode(self, *names, chained=0):
        """One ordinary step, which gets slots, and then chained steps, which do not."""
        for name in names:
            self.allocate(self.requests[name], 1)
        steps = [self.launch(self.runner.decode_batch_start(list(names)))]
        for left in range(chained, -1, -1):
            if left:
                steps.append(self.launch(self.runner.decode_batch_start_chained(steps[-1])))
            tokens = self.runner.decode_batch_finalize(steps.pop(0))
            for name, token in zip(names, tokens, strict=True):
                self.requests[name].tokens.append(token)

    def launch(self, step):
        self.kernels_in_a_step.add(primitives(step.lazy_tokens).count("RopePoolFused"))
        mx.async_eval(step.lazy_tokens)
        return step

    def finish(self, *names):
        for name in names:
            request = self.requests[name]
            self.runner.release_request_row(name, len(request.slots))
            self.runner.remove_request(name)
            self.table.free_rows([request.row])

    def pool(self):
        """[slot, buffer, head, feature], where the buffers are each layer's K and V."""
        pool = self.runner._attention_kv_pool
        return np.array(mx.stack(pool.all_buffers(), 1)) if pool else np.zeros((SLOTS + 1, 1, 1, 1))

    def serve(self):
        """Leaves a prefix in the cache, serves others in its row, and then uses the prefix."""
        self.prefill("cached", list(range(1, 27)))
        for _ in range(4):
            self.decode("cached")
        self.finish("cached")
        cached = self.requests["cached"]
        before = self.pool()[cached.slots]

        self.prefill("alone", [150, 151, 152])
        self.decode("alone", chained=5)
        self.decode("alone")
        self.finish("alone")

        self.prefill("a", list(range(100, 114)))
        self.prefill("b", [160, 161])
        for batch in [("a", "b")] if self.can_batch else [("a",), ("b",)]:
            self.decode(*batch, chained=3)
            self.decode(*batch)
        self.finish("a", "b")

        reused = [] if self.runner.disable_radix_cache else cached.slots
        self.prefill("next turn", [*cached.tokens, 170], reused)
        self.decode("next turn", chained=5)
        self.finish("next turn")

        pool = self.pool()
        changed = pool[cached.slots].view(np.uint8) != before.view(np.uint8)
        return {
            "kernels in a step": sorted(self.kernels_in_a_step),
            "cached slots changed": int(changed.any(axis=(1, 2, 3)).sum()),
            "slots given out": next(self.free_slots) - 1,
            "answers": {name: request.tokens for name, request in self.requests.items()},
            "pool": pool.tolist(),
        }


def install_first(root):
    mlx_fused.sglang.install()
    assert "sglang" not in sys.modules
    return {"install, import": Server(root).serve()}


def import_first(root):
    runs = {f"stock {model}": Server(root, model).serve() for model in MODELS}
    aot = sys.modules[f"{BACK_END}.aot"]

    with (
        patch.dict(os.environ, {SWITCH: "1"}),
        patch.object(aot, "_load_metal_rope_pool_fused", lambda: mlx_fused.rope_pool_fused),
    ):
        runs["kernel without install"] = Server(root).serve()
        with_kernel = Server(root)
    without_kernel = Server(root)

    original = aot.MlxAOTKernelContext.from_decode

    def changed(*, req_to_token_pool, **others):
        return original(req_to_token_pool=req_to_token_pool, **others)

    with (
        patch.object(aot.MlxAOTKernelContext, "from_decode", changed),
        patch.dict(os.environ),
        warnings.catch_warnings(action="ignore"),
    ):
        mlx_fused.sglang.install()
        os.environ[SWITCH] = "1"
        runs["unexpected layout"] = Server(root).serve()

    mlx_fused.sglang.install()
    runs["runner with the kernel, install"] = with_kernel.serve()
    runs["runner without the kernel, install"] = without_kernel.serve()
    runs["import, install"] = Server(root).serve()
    mlx_fused.sglang.install()
    return runs | {f"installed twice {model}": Server(root, model).serve() for model in MODELS}
