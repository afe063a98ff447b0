"""The kernels of a decoding layer alone, against stock MLX's kernels for the same work, on CUDA.

A time is the sum of the kernels' own durations, as PyTorch's profiler records them, so it holds
neither the host's work nor the gaps between launches. Stock is the fastest of its ways.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx

from mlx_fused._integrations.mlx_lm.startup.experts import Experts, Format
from mlx_fused._tools.bench.timing import Contest, Timed, streaming_rate
from mlx_fused._tools.families.delta import contests as delta
from mlx_fused._tools.families.experts.contests import QWEN, experts, linear
from mlx_fused._tools.families.moe.contests import add_and_norm
from mlx_fused._tools.families.router.contests import route
from profiling import record

ROUNDS = 2


def _routed(
    width: int, top_k: int, hidden: int, format: Format, activation: str = "silu"
) -> Experts:
    extras, formats = ("weights", "residual"), (format,) * 3 + (None,) * 3
    return Experts(mx.bfloat16, False, width, top_k, (hidden, 0), activation, extras, formats)


def contests() -> Iterator[tuple[str, Callable[[], Contest]]]:
    four = Format("affine", 4, 64, False)
    # The experts of a layer, and the most tokens at which the rule can apply to them.
    layers = {
        "Qwen3.5-35B-A3B": (QWEN, 256, 128),
        "Qwen3-30B-A3B": (_routed(2048, 8, 768, four), 128, 64),
        "Qwen3-30B-A3B, 6 bits": (_routed(2048, 8, 768, four._replace(bits=6)), 128, 64),
        "Qwen3-30B-A3B, bfloat16": (_routed(2048, 8, 768, Format("", 0, 0, False)), 128, 64),
        "gpt-oss-20b": (_routed(2880, 4, 2880, Format("mxfp4", 4, 32, True), "swiglu_oai"), 32, 32),
        "Mixtral-8x7B": (_routed(4096, 2, 14_336, four), 8, 16),
    }
    for name, (use, count, most) in layers.items():
        for tokens in (1, 8, most):
            yield f"experts of {name}, {tokens} tokens", partial(experts, tokens, use, count)
    products = {
        "Qwen3.5-35B-A3B's gated delta inputs": (2048, (8192, 4096, 32, 32)),
        "Qwen3.5-27B's gate and up": (5120, (17_408, 17_408)),
        "Qwen3.5-27B's down": (17_408, (5120,)),
    }
    for name, sizes in products.items():
        for tokens in (1, 8):
            yield f"{name}, {tokens} tokens", partial(linear, tokens, *sizes)
    for tokens in (1, 8, 128):
        yield f"route, {tokens} tokens", partial(route, tokens)
    for sequences, tokens in ((1, 1), (8, 1), (32, 1), (1, 4), (1, 16)):
        yield f"gated_delta_step, {sequences} x {tokens}", partial(delta.step, sequences, tokens)
    for tokens in (1, 8, 512):
        yield f"add_rms_norm, {tokens} tokens", partial(add_and_norm, tokens)


def kernel_times(step: Timed, layers: int) -> dict[str, float]:
    """Microseconds a layer, for each kernel."""
    mx.eval(step())
    times: dict[str, float] = {}
    for start, end, name in record(lambda: [mx.eval(step()) for _ in range(ROUNDS)]):
        times[name] = times.get(name, 0) + end - start
    return {name: total / ROUNDS / layers for name, total in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the rows whose names hold one of these")
    names, rate = parser.parse_args().names, streaming_rate()
    print(f"{mx.device_info()['device_name']}, streaming {rate:.0f} GB/s")
    for name, make in contests():
        if names and not any(one in name for one in names):
            continue
        contest = make()
        fused = kernel_times(contest.fused, contest.chain.layers)
        ours = [time for kernel, time in fused.items() if "mlx_fused" in kernel]
        between = sum(fused.values()) - sum(ours)  # What chains the layers, for every contender.
        stock, way = min(
            (sum(kernel_times(step, contest.chain.layers).values()) - between, way)
            for way, step in contest.stock.items()
        )
        share = contest.chain.moved / sum(ours) / 1e3 / rate
        parts = " + ".join(f"{time:.1f}" for time in ours)
        print(
            f"{name:<48}ours {parts} us ({share:.0%} of the rate); "
            f"stock {stock:.1f} us ({way}); {stock / sum(ours):.2f}x",
            flush=True,
        )
        del contest
        mx.clear_cache()


if __name__ == "__main__":
    main()
