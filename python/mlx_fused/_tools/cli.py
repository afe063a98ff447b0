"""The command `mlx-fused`."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx

from .._backends import Variant, on_gpu
from .._integrations.mlx_lm import commands as lm_commands
from . import info
from .bench import models, report, timing

_PLAN_FLAGS = ("cores", "heads_per_thread", "most_spans", "most_workers")
_OPS_FLAGS = ("ops", "tokens", *_PLAN_FLAGS)
_MODEL_FLAGS = ("prompt", "batch", "kv_bits")


def _progress(text: str) -> None:
    """Overwrites the last line on a terminal. Elsewhere the results themselves show progress."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _info_command(options: argparse.Namespace) -> int:
    facts, healthy = info.collect()
    print(info.as_text(facts))
    return 0 if healthy else 1


def _selftest_command(options: argparse.Namespace) -> int:
    from .verify.selftest import selftest

    return _info_command(options) or selftest(_progress)


def _bench_command(options: argparse.Namespace) -> int:
    for name in _OPS_FLAGS if options.model else _MODEL_FLAGS:
        if getattr(options, name):
            rule = "cannot be used with" if options.model else "needs"
            sys.exit(f"mlx-fused: --{name.replace('_', '-')} {rule} --model")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        sys.exit("mlx-fused: --plot needs matplotlib; run: pip install matplotlib")
    facts, healthy = info.collect()
    print(info.as_text(facts), flush=True)
    if not healthy:
        return 1
    (_bench_model if options.model else _bench_ops)(options, facts)
    return 0


def _bench_model(options: argparse.Namespace, facts: dict[str, Any]) -> None:
    try:
        from mlx_lm import load
    except ImportError as error:
        sys.exit(f"mlx-fused: --model needs mlx-lm ({error}); run: pip install mlx-lm")
    ways = models.ways(*filter(None, [options.kv_bits]))
    try:
        model = load(options.model)[0]
        reports = {way: prepare(model) for way, prepare in ways.items() if way != "stock"}
    except (OSError, ValueError) as error:
        sys.exit(f"mlx-fused: cannot time {options.model}: {error}")
    summary = [*reports.values()][-1]
    print(f"\n{options.model}\n{summary}\n{models.launches(reports)}")
    print(f"{models.tuning(summary.tuning)}\n{models.HEADER}", flush=True)
    prompt, batch, tokens, rounds = (4096, 8, 64, 3) if on_gpu() else (64, 4, 8, 1)
    prompt, batch = options.prompt or prompt, options.batch or batch
    results: list[models.Result] = []
    for lengths in ([prompt], models.ragged(prompt, batch)):
        if len(lengths) > 1 and not models.can_batch(model):
            print("\nmlx-lm cannot batch this model.")
            break
        results += (own := models.measure(model, lengths, ways, tokens, rounds, _progress))
        _progress("")
        print(models.rows(own), flush=True)
    if options.json:
        document: dict[str, Any] = {"system": facts, "model": options.model, "report": str(summary)}
        document["tuning"] = [*map(asdict, summary.tuning)]
        _write_json(options.json, document | {"results": [*map(asdict, results)]})
    if options.plot:
        models.plot(results, f"{options.model} on {facts['device']}", options.plot)


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")


def _bench_ops(options: argparse.Namespace, facts: dict[str, Any]) -> None:
    rate = timing.streaming_rate()
    print(
        f"\nStreaming rate: {rate:.1f} GB/s. Times are per call, in bfloat16, with graph building."
    )
    choices = {name: value for name in _PLAN_FLAGS if (value := getattr(options, name))}
    if choices:
        print("Forced:", ", ".join(f"{name} {value}" for name, value in choices.items()))
    print(report.HEADER, flush=True)
    ops = options.ops or report.CONTESTS
    work = [(op, tokens) for op in ops for tokens in options.tokens or report.usual_sizes(op)]
    results = []
    for done, (op, tokens) in enumerate(work):
        _progress(f"[{done + 1}/{len(work)}] {op}, {tokens} tokens")
        results.append(report.measure(op, tokens, Variant(**choices)))
        _progress("")
        print(report.row(results[-1]), flush=True)
    if options.json:
        rows = [asdict(result) | {"speedup": result.speedup} for result in results]
        _write_json(options.json, {"system": facts, "streaming_gb_per_s": rate, "results": rows})
    if options.plot:
        report.plot(results, facts["device"], options.plot)


def _count(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, but got {text}")
        return int(text)

    return read


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be a file in a folder that exists, but got {text}")
    return path


def _image(text: str) -> Path:
    if Path(text).suffix not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"must end in .png, .svg or .pdf, but got {text}")
    return _new_file(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mlx-fused", description="Fused kernels for MLX.")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, run, summary in (
        ("info", _info_command, "show versions, the back end and the device"),
        ("selftest", _selftest_command, "check every kernel on this device against an oracle"),
        ("bench", _bench_command, "time the ops, or a whole model, against stock MLX"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument(
            "--cpu", action="store_true", help="use the CPU even if there is a GPU"
        )
        command.set_defaults(run=run)

    for name in lm_commands.COMMANDS:
        commands.add_parser(name, help=f"mlx_lm.{name} with its own flags, on an accelerated model")

    bench, ops = commands.choices["bench"], list(report.CONTESTS)
    bench.add_argument("--json", type=_new_file, metavar="FILE", help="also write the results here")
    bench.add_argument("--plot", type=_image, metavar="FILE", help="also plot them here")
    add = bench.add_argument_group("ops").add_argument
    add("--ops", nargs="+", choices=ops, metavar="OP", help=", ".join(ops))
    add("--tokens", nargs="+", type=_count(1, 1 << 17), metavar="N", help="batch sizes to time")
    add = bench.add_argument_group("choices to force on the ops' plans").add_argument
    add("--cores", type=_count(1, 1024), metavar="N", help="plan for a device with this many")
    add("--heads-per-thread", type=int, choices=(1, 2, 4), help="in the RoPE ops on a GPU")
    add("--most-spans", type=_count(8, 4096), metavar="N", help="parts of a long sequence")
    add("--most-workers", type=_count(1, 4096), metavar="N", help="for a sequence's KV head")
    add = bench.add_argument_group("a whole model: stock, accelerated and paged").add_argument
    add("--model", metavar="PATH_OR_REPO", help="anything that mlx-lm loads")
    add("--prompt", type=_count(2, 1 << 20), metavar="N", help="tokens in the longest prompt")
    add("--batch", type=_count(2, 1024), metavar="N", help="sequences in the ragged batch")
    add("--kv-bits", type=int, choices=(4, 8), help="also time quantized pools")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments and arguments[0] in lm_commands.COMMANDS:
        return lm_commands.run(arguments[0], arguments[1:])
    options = _parser().parse_args(arguments)
    with mx.stream(mx.cpu if options.cpu else mx.default_device()):
        return int(options.run(options))
