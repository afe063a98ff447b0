"""paged_attention against its peers and against stock MLX, in microseconds a layer.

kernel   replays a CUDA graph, and so leaves out the host's work and FlashInfer's planning.
         FlashInfer is optional: pip install torch flashinfer-python
shapes   does the same for other heads and blocks, as a share of the streaming rate.
wall     includes building the graph, and runs on any device. "gather" copies the sequences out of
         their pools, as a paged engine has to with stock MLX. "padded" reads a cache that is padded
         to the longest sequence, as mlx-lm does.
torch    runs on the CPU, against PyTorch in float32 on contiguous keys: pip install torch
scaling  shows time and memory with ten times the sequences, the keys or the pool.
"""

import argparse
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx

import replay
from mlx_fused._backends import on_gpu
from mlx_fused._tools.bench.timing import microseconds, normal, streaming_rate
from mlx_fused._tools.families.attention.contests import DTYPE, Workload, sdpa

# The new tokens of each sequence, and the lengths with them.
ROWS = {
    "1 x 1k": (1, [1000]),
    "1 x 32k": (1, [32_000]),
    "1 x 128k": (1, [128_000]),
    "32 x 2k": (1, [2000] * 32),
    "32 ragged": (1, [round(2 ** (7 + 7 * i / 31)) for i in range(32)]),
    "verify 4, 8 x 8k": (4, [8000] * 8),
    "prompt 512 on 8k": (512, [8000]),
    "prompt 4k": (4096, [4096]),
}
DECODING = [name for name, (new, _) in ROWS.items() if new == 1]

SHAPES: dict[str, dict[str, int]] = {
    "head size 64": {"size": 64},
    "head size 256": {"size": 256},
    "1 head to a KV head": {"heads": 8},
    "7 heads to a KV head": {"heads": 56},
    "16 heads to a KV head": {"heads": 128},
    "blocks of 1": {"block_size": 1},
    "blocks of 256": {"block_size": 256},
}


def flashinfer_time(work: Workload) -> float:
    import flashinfer
    import torch

    lengths = torch.tensor(work.lengths)
    used = torch.tensor([0] + [own.size for own in work.blocks])
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        torch.zeros(512 << 20, dtype=torch.uint8, device="cuda"), "NHD", backend="fa2"
    )
    tables = (
        torch.arange(len(used)) * work.new,
        used.cumsum(0),
        torch.tensor(mx.concatenate(work.blocks).tolist()),
        (lengths - 1) % work.block_size + 1,
    )
    sizes = work.heads, work.kv_heads, work.size, work.block_size
    wrapper.plan(
        *(x.int().cuda() for x in tables), *sizes, causal=work.new > 1, q_data_type=torch.bfloat16
    )
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    q = random(work.q.shape)
    pools = [(random(k.shape), random(v.shape)) for k, v in work.pools]
    calls = [partial(wrapper.run, q, pools[i % len(pools)]) for i in range(work.chain.layers)]
    return replay.torch_microseconds(calls)


def kernel_time(timer: replay.KernelTimer, work: Workload, **options: int) -> float:
    # MLX keeps what the host makes, and arrays of up to 8 bytes, outside the device's own memory.
    # FlashInfer has its index arrays on the device.
    mx.eval(lengths := mx.pad(work.kv_lens, (0, 4))[:-4])
    work.kv_lens = lengths
    calls = [partial(work.layer, work.q, i, **options) for i in range(work.chain.layers)]
    return timer.microseconds(calls)


def kernel_table(rows: Sequence[str]) -> None:
    timer, rate = replay.KernelTimer(), streaming_rate()
    print(f"\nThe kernels alone. The device streams {rate:.0f} GB/s.")
    print(f"{'':<18}{'ours':>8}{'of stream':>10}{'FlashInfer':>12}{'ratio':>7}   8 bits   4 bits")
    for name in rows:
        work = Workload(*ROWS[name])
        ours = kernel_time(timer, work)
        peer = flashinfer_time(work) if importlib.util.find_spec("flashinfer") else float("nan")
        line = f"{name:<18}{ours:>8.1f}{work.chain.moved / ours / 1e3 / rate:>10.0%}"
        line += f"{peer:>12.1f}{ours / peer:>7.2f}"
        for bits in (8, 4):
            line += f"{kernel_time(timer, Workload(*ROWS[name], bits)) / ours:>8.2f}x"
        print(line, flush=True)
    window = kernel_time(timer, Workload(1, [128_000]), window_size=1024)
    whole = kernel_time(timer, Workload(1, [1024]))
    print(f"A window of 1,024 on 128k keys: {window:.1f}. 1,024 keys: {whole:.1f}.")


def shapes_table(rows: Sequence[str]) -> None:
    timer, rate = replay.KernelTimer(), streaming_rate()
    print(f"\nThe kernels alone, as a share of {rate:.0f} GB/s.")
    print(" " * 22 + "".join(f"{name:>12}" for name in rows))
    for shape, sizes in SHAPES.items():
        works = (Workload(*ROWS[name], **sizes) for name in rows)
        shares = [work.chain.moved / kernel_time(timer, work) / 1e3 / rate for work in works]
        print(f"{shape:<22}" + "".join(f"{share:>12.0%}" for share in shares), flush=True)
        mx.clear_cache()


def padded(work: Workload) -> Callable[[], mx.array]:
    batch, longest = len(work.lengths), max(work.lengths)
    shape = batch, work.kv_heads, longest // 256 * 256 + 256, work.size
    # As many sets as hold as much as the pools do.
    sets = max(len(work.pools) * sum(work.lengths) // (batch * longest), 2)
    caches = [[normal(*shape, dtype=DTYPE)[:, :, :longest] for _ in "kv"] for _ in range(sets)]
    mask = "causal" if work.new > 1 else None
    if min(work.lengths) < longest:
        mask = mx.arange(longest) >= longest - mx.array(work.lengths).reshape(-1, 1, 1, 1)
    first = normal(batch, work.heads, work.new, work.size, dtype=DTYPE)

    def step() -> mx.array:
        q = first
        for index in range(work.chain.layers):
            q = sdpa(q, *caches[index % sets], mask=mask)
        return q

    return step


def extra_memory(work: Workload) -> int:
    """The bytes that one call allocates."""
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(work.layer(work.q, 0))
    return mx.get_peak_memory() - before


def wall_table(rows: Sequence[str]) -> None:
    print(f"\nWall time.\n{'':<18}{'ours':>9}{'gather':>11}{'gain':>7}", end="")
    print(f"{'padded':>11}{'gain':>7}" * on_gpu() + "  extra memory")
    for name in rows:
        work = Workload(*ROWS[name])
        steps = {"ours": work.fused, "gather": work.gather}
        # The CPU would take minutes over the padding.
        steps |= {"padded": padded(work)} if on_gpu() else {}
        times = microseconds(steps, work.chain.layers)
        ours = times.pop("ours")
        stock = "".join(f"{time:>11.1f}{time / ours:>7.2f}" for time in times.values())
        share = extra_memory(work) / work.chain.moved
        print(f"{name:<18}{ours:>9.1f}{stock}{share:>14.1%}", flush=True)
        del work, steps
        mx.clear_cache()


def torch_steps(work: Workload) -> dict[str, Callable[[], tuple[()]]]:
    """With PyTorch's own grouping, and with a KV head's query heads as the rows of one query."""
    import torch

    same = len(set(work.lengths)) == 1
    batches = [(len(work.lengths), work.lengths[0])] if same else [(1, n) for n in work.lengths]
    sets = [
        [[torch.randn(b, work.kv_heads, n, work.size) for _ in "kv"] for b, n in batches]
        for _ in work.pools
    ]

    def step(heads: int) -> tuple[()]:
        q = torch.randn(batches[0][0], heads, work.heads // heads, work.size)
        for index in range(work.chain.layers):
            for k, v in sets[index % len(sets)]:
                torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return ()

    return {"grouped": partial(step, work.heads), "folded": partial(step, work.kv_heads)}


def torch_table(rows: Sequence[str]) -> None:
    mx.set_default_device(mx.Device(mx.cpu))
    print(f"\nOn the CPU.\n{'':<18}{'ours':>9}{'grouped':>10}{'folded':>10}{'ours / best':>13}")
    for name in rows:
        work = Workload(*ROWS[name])
        ours, *peers = microseconds(
            {"ours": work.fused, **torch_steps(work)}, work.chain.layers
        ).values()
        times = "".join(f"{time:>10.0f}" for time in peers)
        print(f"{name:<18}{ours:>9.0f}{times}{ours / min(peers):>13.2f}", flush=True)
        del work
        mx.clear_cache()


def scaling_table() -> None:
    sequences, keys = (32, 2000) if on_gpu() else (4, 2000)
    larger = {
        "sequences": partial(Workload, 1, [keys] * 10 * sequences),
        "keys": partial(Workload, 1, [10 * keys] * sequences),
        "pool": partial(Workload, 1, [keys] * sequences, spare_blocks=9 * sequences * keys // 16),
    }
    base = Workload(1, [keys] * sequences)
    print(f"\nAgainst {sequences} x {keys}.\n{'ten times the':<14}{'time':>8}{'memory':>8}")
    for name, make in larger.items():
        work = make()
        own, usual = microseconds({"own": work.fused, "base": base.fused}, 1).values()
        time = own / work.chain.layers / (usual / base.chain.layers)
        print(f"{name:<14}{time:>8.2f}{extra_memory(work) / extra_memory(base):>8.2f}", flush=True)
        del work
        mx.clear_cache()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=("kernel", "shapes", "wall", "torch", "scaling"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, metavar="ROW")
    parser.add_argument("--no-build", action="store_true", help=f"use {replay.LIBRARY} as it is")
    options = parser.parse_args()
    print(mx.device_info()["device_name"])
    if options.table in ("kernel", "shapes") and not options.no_build:
        replay.build()
    match options.table:
        case "kernel":
            kernel_table(options.rows or [*ROWS])
        case "shapes":
            shapes_table(options.rows or ["1 x 128k", "32 x 2k", "32 ragged"])
        case "wall":
            wall_table(options.rows or [*ROWS])
        case "torch":
            torch_table([name for name in options.rows or ROWS if name in DECODING])
        case "scaling":
            scaling_table()


if __name__ == "__main__":
    main()
