"""The CUDA kernel alone, against those of SGLang and FlashInfer.

Each figure is the median replay of a CUDA graph of 32 layers with tensors of their own, divided
by 32. The peers are optional: pip install torch sglang flashinfer-python
"""

import argparse
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

import mlx_fused
import replay
from mlx_fused._tools.bench.timing import normal, streaming_rate
from mlx_fused._tools.families.rope.contests import BASE, PoolWrite

Q_HEADS, HEADS, SIZE = PoolWrite().heads
SLOTS, PAGE, LAYERS, POSITIONS = 32768, 16, 32, 4096


def shapes(tokens: int) -> list[tuple[int, int, int]]:
    """Of q, k, v and the two pools."""
    rows = (tokens, Q_HEADS), (tokens, HEADS), (tokens, HEADS), (SLOTS, HEADS), (SLOTS, HEADS)
    return [(*row, SIZE) for row in rows]


def our_calls(tokens: int) -> list[Callable[[], Any]]:
    # MLX keeps arrays of up to 8 bytes in managed memory. The peers have theirs on the device.
    positions = mx.random.randint(0, POSITIONS, (max(tokens, 4),))[:tokens]
    slots = mx.random.permutation(SLOTS).astype(mx.int32)[:tokens]
    layers = [[normal(*s, dtype=mx.bfloat16) for s in shapes(tokens)] for _ in range(LAYERS)]
    return [
        partial(mlx_fused.rope_pool_fused, q, k, v, positions, slots, *pools, rope_base=BASE)
        for q, k, v, *pools in layers
    ]


def sglang(step: SimpleNamespace, q: Any, k: Any, v: Any, *pools: Any) -> None:
    from sglang.kernels.ops.attention.rope import apply_rope_inplace_with_kvcache

    flat = [pool.flatten(1) for pool in pools]
    apply_rope_inplace_with_kvcache(
        q, k, v, *flat, step.table, step.positions, step.slots, is_neox=True
    )


def flashinfer(step: SimpleNamespace, q: Any, k: Any, v: Any, *pools: Any) -> None:
    from flashinfer import append_paged_kv_cache, apply_rope_with_cos_sin_cache_inplace

    apply_rope_with_cos_sin_cache_inplace(
        step.positions, q.flatten(1), k.flatten(1), SIZE, step.table, True
    )
    # One sequence owns every page in order, so that a token's slot is its position in it.
    paged = tuple(pool.unflatten(0, (-1, PAGE)) for pool in pools)
    append_paged_kv_cache(k, v, step.sequence, step.slots, paged, *step.pages)


def time_peer(peer: Callable[..., None], tokens: int) -> float:
    import torch

    with torch.device("cuda"):
        angles = torch.arange(POSITIONS)[:, None] * BASE ** (-torch.arange(0, SIZE, 2) / SIZE)
        pages = torch.arange(SLOTS // PAGE), torch.tensor([0, SLOTS // PAGE]), torch.tensor([PAGE])
        step = SimpleNamespace(
            table=torch.cat([angles.cos(), angles.sin()], -1),
            positions=torch.randint(POSITIONS, (tokens,)).int(),
            slots=torch.randperm(SLOTS)[:tokens].int(),
            sequence=torch.zeros(tokens).int(),
            pages=[x.int() for x in pages],
        )
        layers = [
            [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes(tokens)]
            for _ in range(LAYERS)
        ]
    return replay.torch_microseconds([partial(peer, step, *layer) for layer in layers])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-build", action="store_true", help=f"use {replay.LIBRARY} as it is")
    if not parser.parse_args().no_build:
        replay.build()
    timer, rate = replay.KernelTimer(), streaming_rate()
    print(f"{mx.device_info()['device_name']}, streaming {rate:.0f} GB/s")
    print(f"An empty kernel: {timer.microseconds(our_calls(1), empty=True):.2f} us")
    print(f"{'tokens':>6}{'ours us':>10}{'of stream':>10}{'SGLang us':>15}{'FlashInfer us':>15}")
    for tokens in (1, 8, 64, 512, 4096, 16384):
        ours = timer.microseconds(our_calls(tokens))
        mx.clear_cache()
        line = f"{tokens:>6}{ours:>10.2f}{PoolWrite().moved(tokens) / ours / 1e3 / rate:>10.0%}"
        for peer in (sglang, flashinfer):
            try:
                line += f"{time_peer(peer, tokens):>15.2f}"
            except ImportError:
                line += f"{'not installed':>15}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
