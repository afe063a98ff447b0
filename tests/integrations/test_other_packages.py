"""accelerate with the real code of mlx-vlm and mlx-audio."""

import json
import sys

import mlx.core as mx
import pytest

from architectures import TOLERANCE
from toolchain import downloaded, python

pytestmark = pytest.mark.xdist_group("other packages")

# mlx-vlm 0.6 is the series that vllm-metal pins, and 0.8 needs a newer MLX than that engine's.
VLM = "0.8.6" if mx.__version__ >= "0.32.4" else "0.6.17"
RUNS = ("vlm_gemma3", "vlm_gemma3n", "vlm_gemma4", "audio_qwen3_asr", "audio_llama")


@pytest.fixture(scope="module")
def runs():
    """In an interpreter of its own, since importing these packages changes the process."""
    packages = f"mlx-vlm=={VLM}", "mlx-audio==0.6.5"
    folders = (
        downloaded("-".join(packages), "--no-deps", *packages),
        downloaded(f"requests-httpx-{sys.implementation.cache_tag}", "requests", "httpx"),
    )
    code = f"""
import json, sys
sys.path += sys.argv[1:]
import mlx.core as mx
from integrations import other_packages
mx.random.seed(0)
print(json.dumps({{name: getattr(other_packages, name)() for name in {RUNS}}}))
"""
    return json.loads(python(code, *folders).splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "layers", "package"),
    [
        ("vlm_gemma3", 6, "mlx_vlm"),
        ("audio_qwen3_asr", 2, "mlx_audio"),
        ("audio_llama", 2, "mlx_audio"),
    ],
)
def test_language_model_fuses_with_its_own_caches_and_keeps_its_logits(runs, name, layers, package):
    run = runs[name]
    assert run["cache"].startswith(package)
    assert len(run["fused"]) == run["launches"] == layers
    assert run["difference"] < TOLERANCE


@pytest.mark.parametrize("name", ["vlm_gemma3", "audio_qwen3_asr"])
def test_encoder_is_reported_with_its_reason(runs, name):
    assert set(runs[name]["skipped"].values()) == {"it has no RoPE module"}


def test_rope_module_of_the_package_is_the_one_that_fused(runs):
    assert runs["audio_llama"]["rope"].startswith("mlx_audio")


@pytest.mark.parametrize("name", ["vlm_gemma3n", "vlm_gemma4"])
def test_every_layer_of_gemma_that_has_a_cache_fuses(runs, name):
    run = runs[name]
    assert len(run["fused"]) == run["launches"] == run["caches"] > 0
    assert run["difference"] < 10 * TOLERANCE
