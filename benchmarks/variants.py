"""What rotations, layouts, shapes and pool sizes cost, against the plain case in the same run."""

import argparse
from collections.abc import Callable
from functools import partial

import mlx.core as mx

from mlx_fused import Rotary, rope_pool_fused
from mlx_fused._backends import on_gpu
from mlx_fused._tools.bench.timing import Contest, microseconds
from mlx_fused._tools.families.rope.contests import BASE, PoolWrite, append_kv

Maker = Callable[[int], Contest]


def variants() -> dict[str, Maker]:
    angles = mx.arange(4096)[:, None] * BASE ** (-mx.arange(0, 128, 2) / 128)
    sections = [0] * 16 + [1] * 24 + [2] * 24
    rotations = {
        "traditional": Rotary(128, base=BASE, traditional=True),
        "first half rotated": Rotary(64, base=BASE),
        "last quarter rotated": Rotary(32, base=BASE, start=96),
        "freqs, scale and mscale": Rotary(128, freqs=range(1, 65), scale=0.25, mscale=1.2),
        "cos/sin tables": Rotary.from_tables(mx.cos(angles), mx.sin(angles)),
        "no rotation": Rotary(0),
    }
    heads = (9, 3, 64), (28, 4, 128), (64, 8, 64), (8, 4, 256), (32, 32, 96)
    return {
        **{name: PoolWrite(rotary=rotary) for name, rotary in rotations.items()},
        "M-RoPE": PoolWrite(rotary=Rotary(128, base=BASE, axes=sections), axes=3),
        "paged NHD": PoolWrite(layout="NHD"),
        "paged HND": PoolWrite(layout="HND"),
        "V of size 64": PoolWrite(v_size=64),
        "pools ten times as large": PoolWrite(pool_factor=10),
        **{f"heads {shape}": PoolWrite(shape) for shape in heads},
        "float16": PoolWrite(dtype=mx.float16),
        "float32": PoolWrite(dtype=mx.float32),
        "split QKV": PoolWrite(projection=True),
        "heads (16, 16, 72)": PoolWrite((16, 16, 72)),
    }


def compare(name: str, maker: Maker, plain: Contest, tokens: int) -> None:
    contest = maker(tokens)
    # One layer each, since a chain's length depends on its size.
    times = microseconds({"own": contest.fused, "plain": plain.fused}, 1)
    own, base = times["own"] / contest.chain.layers, times["plain"] / plain.chain.layers
    rate, base_rate = contest.chain.moved / own / 1e3, plain.chain.moved / base / 1e3
    print(f"{name:<28}{tokens:>7}{own:>10.1f}{rate:>9.1f}{base_rate / rate:>15.2f}", flush=True)
    del contest
    mx.clear_cache()


def allocated(tokens: int) -> str:
    """The peak memory of one call, beside the size of q_rot and k_rot."""
    q, k, v = (mx.random.normal((tokens, heads, 128)) for heads in (32, 8, 8))
    indices, pools = mx.arange(tokens), [mx.zeros((10 * tokens, 8, 128)) for _ in "kv"]
    mx.eval(q, k, v, indices, pools)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(rope_pool_fused(q, k, v, indices, indices, *pools, rope_base=BASE))
    ratio = (mx.get_peak_memory() - before) / (q.nbytes + k.nbytes)
    return f"A call allocates {ratio:.3f} times the size of q_rot and k_rot."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384 if on_gpu() else 1024)
    tokens = parser.parse_args().tokens
    print(mx.device_info()["device_name"])
    print(allocated(tokens))
    print(f"{'':<28}{'tokens':>7}{'us':>10}{'GB/s':>9}{'time per byte':>15}")
    plain = PoolWrite()(tokens)
    for name, maker in variants().items():
        compare(name, maker, plain, tokens)
    compare("pools ten times as large", PoolWrite(pool_factor=10), PoolWrite()(1), 1)
    compare(
        "append_kv, 1,000 against 10", partial(append_kv, sequences=1000), append_kv(tokens), tokens
    )


if __name__ == "__main__":
    main()
