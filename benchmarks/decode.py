"""Whole models in mlx-lm: stock, accelerated, paged and compiled.

The weights are random. The ways take turns on one model, and the median counts.
"""

import argparse
import copy
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step, generation_stream
from mlx_lm.models.cache import BatchKVCache, make_prompt_cache

from mlx_fused import accelerate
from mlx_fused._tools.bench.models import Ways, ways
from models import DENSE, KV_HEADS, QUANTIZED, build

PROMPT, REPLY, WARM_UP, STEPS = 128, 256, 6, 24

BATCHES = {
    "1 x 128": [128],
    "1 x 2k": [2000],
    "1 x 32k": [32_000],
    "8 x 2k": [2000 - 7 * i for i in range(8)],
    "32 x 2k": [2000] * 32,
    "32 ragged": [round(128 * 128 ** (i / 31)) // 2 for i in range(32)],
}

# Tokens in the cache of each sequence, and new ones.
VERIFIED = {"verify 4": (1500, 4), "verify 16": (1500, 16)}


def keys(model: Any, sequences: int, tokens: int) -> mx.array:
    x = mx.random.normal((1, KV_HEADS, tokens, model.args.head_dim), mx.bfloat16)
    mx.eval(x)
    return mx.broadcast_to(x, (sequences, *x.shape[1:]))


def append(caches: list[Any], x: mx.array) -> list[Any]:
    for cache in caches:
        cache.update_and_fetch(x, x)
    mx.eval([cache.state for cache in caches])
    return caches


def merged(requests: list[list[Any]]) -> list[Any]:
    return [layer[0].merge(layer) for layer in zip(*requests, strict=True)]


def prompted(model: Any, length: int) -> list[Any]:
    """One token shows the shapes of the keys, and gives a recurrent layer its states."""
    caches = make_prompt_cache(model)
    mx.eval(model(mx.array([[1]]), cache=caches))
    for cache in caches:
        if getattr(cache, "keys", None) is not None:
            shapes = ((1, x.shape[1], length - 1, x.shape[3]) for x in (cache.keys, cache.values))
            cache.update_and_fetch(*(mx.random.normal(shape, mx.bfloat16) for shape in shapes))
    mx.eval([cache.state for cache in caches])
    return caches


def is_dense(model: Any) -> bool:
    return model.model_type in ("llama", "qwen3") and "scales" not in model.layers[0].mlp.up_proj


def filled(model: Any, lengths: list[int]) -> list[Any]:
    """The caches that the model has after such prompts, with random keys."""
    if len(lengths) > 1 and is_dense(model) and not hasattr(model, "make_cache"):
        # What merging would give, without holding it twice.
        caches = [BatchKVCache([max(lengths) - own for own in lengths]) for _ in model.layers]
        return append(caches, keys(model, len(lengths), max(lengths)))
    requests = [prompted(model, own) for own in lengths]
    return merged(requests) if len(lengths) > 1 else requests[0]


def decoding(model: Any, caches: list[Any], sequences: int, new: int = 1) -> Iterator[None]:
    """As mlx-lm does, it builds each step while the one before runs."""
    tokens = mx.arange(sequences * new).reshape(sequences, new)
    while True:
        previous, tokens = tokens, model(tokens, cache=caches).argmax(-1)
        mx.async_eval(tokens)
        yield mx.eval(previous)


def milliseconds(step: Callable[[], object]) -> float:
    for _ in range(WARM_UP):
        step()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    return (time.perf_counter() - start) * 1e3 / STEPS


def step(model: Any, lengths: list[int]) -> float:
    return milliseconds(decoding(model, filled(model, lengths), len(lengths)).__next__)


def verifying_step(model: Any, length: int, new: int) -> float:
    return milliseconds(decoding(model, filled(model, [length]), 1, new).__next__)


def unmasked_step(model: Any, lengths: list[int]) -> float:
    """As if every sequence were the longest. Such a batch needs no mask, and MLX no slow path."""
    caches = append(make_prompt_cache(model), keys(model, len(lengths), max(lengths)))
    return milliseconds(decoding(model, caches, len(lengths)).__next__)


def first_token(model: Any, length: int) -> float:
    start = time.perf_counter()
    next(generate_step(mx.arange(length), model))
    return (time.perf_counter() - start) * 1e3


def single(model: Any) -> float:
    return milliseconds(generate_step(mx.arange(PROMPT), model, max_tokens=-1).__next__)


def batched(model: Any, size: int) -> float:
    generator = BatchGenerator(model, max_tokens=4 * STEPS, prefill_batch_size=size)
    generator.insert([list(range(PROMPT - index)) for index in range(size)])
    try:
        return milliseconds(generator.next)
    finally:
        generator.close()


def whole_reply(model: Any) -> float:
    """With no warming up, so that any traces count. The prompt does not."""
    steps = generate_step(mx.arange(PROMPT), model, max_tokens=REPLY + 1)
    next(steps)
    start = time.perf_counter()
    count = len(list(steps))
    return (time.perf_counter() - start) * 1e3 / count


def changing_batch(model: Any) -> float:
    """Every ten steps a request joins or leaves, so that the batch goes from 1 to 8 and back."""
    requests = [prompted(model, PROMPT - index) for index in range(8)]
    sizes = [*range(1, 9), *range(7, 0, -1)]
    start = time.perf_counter()
    for size in sizes:
        steps = decoding(model, merged(copy.deepcopy(requests[:size])), size)
        for _ in range(10):
            next(steps)
    return (time.perf_counter() - start) * 1e2 / len(sizes)


TIMINGS: dict[str, dict[str, Callable[[Any], float]]] = {
    "steps": {name: partial(step, lengths=lengths) for name, lengths in BATCHES.items()}
    | {name: partial(verifying_step, length=n, new=new) for name, (n, new) in VERIFIED.items()},
    "first-token": {f"{n} tokens": partial(first_token, length=n) for n in (128, 8000)},
    "loops": {"generate": single, "256 tokens": whole_reply, "changing batch": changing_batch}
    | {f"batch of {n}": partial(batched, size=n) for n in (8, 32)},
}


def active_memory() -> int:
    gc.collect()
    mx.synchronize()
    mx.synchronize(generation_stream)
    return mx.get_active_memory()


def compare(model: Any, part: str, case: str, ways: Ways, rounds: int) -> str:
    contenders = {way: (prepare, TIMINGS[part][case]) for way, prepare in ways.items()}
    if len(lengths := BATCHES.get(case, [])) > 1 and is_dense(model):
        contenders["stock with no mask"] = ways["stock"], partial(unmasked_step, lengths=lengths)
    times: dict[str, list[float]] = {way: [] for way in contenders}
    reports = {}
    for _ in range(rounds):
        for way, (prepare, timing) in contenders.items():
            reports[way] = prepare(model)
            active_memory()
            times[way].append(timing(model))
    medians = {way: statistics.median(own) for way, own in times.items()}
    cells = [f"{way} {ms:.2f} ms ({medians['stock'] / ms:.2f}x)" for way, ms in medians.items()]
    if case == "1 x 128" and (launches := getattr(reports.get("paged"), "launches", None)):
        stock, ours = (count / len(model.layers) for count in launches)
        cells.append(f"launches a layer {stock:.1f}, paged {ours:.1f}")
    return "; ".join(cells)


def bytes_of(model: Any, tokens: int, bits: int | None) -> float:
    """A quantized group of 64 features has a scale and a bias."""
    feature = bits / 8 + 4 / 64 if bits else 2
    return tokens * len(model.layers) * 2 * KV_HEADS * model.args.head_dim * feature


def held_after_decoding(model: Any, make: Callable[[], list[Any]], sequences: int) -> int:
    before = active_memory()
    steps = decoding(model, make(), sequences)
    milliseconds(steps.__next__)
    return active_memory() - before


def growth_peak(model: Any) -> float:
    """The most memory for each byte of tokens, while a batch grows from 2,000 tokens to 3,000."""
    chunk, before = keys(model, 32, 25), active_memory()
    caches, peaks = filled(model, BATCHES["32 x 2k"]), []
    while caches[0].size() < 3000:
        mx.reset_peak_memory()
        tokens = 32 * append(caches, chunk)[0].size()
        peaks.append((mx.get_peak_memory() - before) / bytes_of(model, tokens, None))
    return max(peaks)


def memory(model: Any) -> Iterator[tuple[str, str]]:
    lengths = BATCHES["32 ragged"]
    tokens = sum(lengths) + len(lengths) * (WARM_UP + STEPS)
    for way, prepare in ways(8, 4).items():
        prepare(model)
        held = held_after_decoding(model, partial(filled, model, lengths), len(lengths))
        needed = bytes_of(model, tokens, getattr(prepare, "keywords", {}).get("kv_bits"))
        yield f"32 ragged, {way}", f"{held / 2**30:.2f} GiB ({held / needed:.2f}x its tokens)"

    def on_one_prefix() -> list[Any]:
        prefix = filled(model, [8000])
        return merged([copy.deepcopy(prefix) for _ in range(32)])

    accelerate(model, paged=True)
    held = held_after_decoding(model, on_one_prefix, 32)
    yield "32 on one prefix", f"{held / bytes_of(model, 8000, None):.2f}x the prefix"
    yield "peak while growing", f"{growth_peak(model):.2f}x its tokens"


def main() -> None:
    parts = [*TIMINGS, "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=[*DENSE, *QUANTIZED], default=["Qwen3-0.6B", "Llama-3-8B"]
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--cases", nargs="+", help="only those of these names, such as '1 x 128'")
    parser.add_argument("--ways", nargs="+", default=[*ways()], help="beside stock")
    parser.add_argument("--layers", type=int, help="build only the first so many")
    parser.add_argument("--kv-bits", nargs="+", type=int, choices=(4, 8), default=[])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(mx.device_info()["device_name"])
    usual = ways()
    chosen = {
        name: way
        for name, way in ways(*options.kv_bits).items()
        if name in ("stock", *options.ways) or name not in usual
    }
    for name in options.models:
        model = build(name, options.layers)
        # Memory is compared with that of a dense model's keys.
        for part in (one for one in options.parts if one != "memory" or name in DENSE):
            # A first token takes so little time that it needs more rounds, and can have them.
            rounds = options.rounds * (3 if part == "first-token" else 1)
            lines = (
                (case, compare(model, part, case, chosen, rounds))
                for case in TIMINGS.get(part, {})
                if case in (options.cases or [case])
            )
            for case, line in memory(model) if part == "memory" else lines:
                print(f"{name:<17}{part:<13}{case:<26}{line}", flush=True)
                mx.clear_cache()
        del model
        gc.collect()


if __name__ == "__main__":
    main()
