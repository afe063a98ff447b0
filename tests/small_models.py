"""Two-layer models of one size, for tests that look at accelerate and not at an architecture."""

import mlx.core as mx

import architectures
from helpers import distance
from mlx_fused import accelerate

LAYERS = 2
SIZES = {
    "hidden_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 100,
    "rope_theta": 1e4,
    "rope_scaling": None,
}


def small(name="qwen3", **changes):
    return architectures.build(name, **SIZES | changes)


def pair(name="qwen3", options=None, **changes):
    """A stock model, and its twin after accelerate with these options."""
    fused = small(name, **changes)
    accelerate(fused, **options or {})
    return small(name, **changes), fused


def tokens(batch, length, seed=0):
    return (mx.arange(batch * length).reshape(batch, length) * 7 + 13 * seed) % 100


def assert_close(a, b, tolerance=1e-4):
    assert distance(a, b) < tolerance * mx.abs(b).max().item()
