"""The command `mlx-fused`."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import mlx.core as mx

from .._integrations.mlx_lm import commands as lm_commands
from . import info
from .bench import report, timing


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
    if options.plot and not importlib.util.find_spec("matplotlib"):
        sys.exit("mlx-fused: --plot needs matplotlib; run: pip install matplotlib")
    facts, healthy = info.collect()
    print(info.as_text(facts))
    if not healthy:
        return 1
    rate = timing.streaming_rate()
    print(
        f"\nStreaming rate: {rate:.1f} GB/s. Times are per call, in bfloat16, with graph building."
    )
    print(report.HEADER, flush=True)
    sizes = options.tokens or ([1, 8, 64, 512, 4096] if timing.on_gpu() else [1, 64, 512])
    work = [(op, tokens) for op in options.ops for tokens in sizes]
    results = []
    for done, (op, tokens) in enumerate(work):
        _progress(f"[{done + 1}/{len(work)}] {op}, {tokens} tokens")
        results.append(report.measure(op, tokens, options.heads_per_thread))
        _progress("")
        print(report.row(results[-1]), flush=True)
    if options.json:
        rows = [asdict(result) | {"speedup": result.speedup} for result in results]
        document = {"system": facts, "streaming_gb_per_s": rate, "results": rows}
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    if options.plot:
        report.plot(results, facts["device"], options.plot)
    return 0


def _tokens(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1 << 17:
        raise argparse.ArgumentTypeError(f"must be from 1 to {1 << 17}, but got {text}")
    return int(text)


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
        ("bench", _bench_command, "time the ops against stock MLX"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument(
            "--cpu", action="store_true", help="use the CPU even if there is a GPU"
        )
        command.set_defaults(run=run)

    for name in lm_commands.COMMANDS:
        commands.add_parser(name, help=f"mlx_lm.{name} with its own flags, on an accelerated model")

    bench, ops = commands.choices["bench"], list(report.CONTESTS)
    bench.add_argument(
        "--ops", nargs="+", choices=ops, default=ops, metavar="OP", help=", ".join(ops)
    )
    bench.add_argument("--tokens", nargs="+", type=_tokens, metavar="N", help="batch sizes to time")
    bench.add_argument(
        "--heads-per-thread", type=int, choices=(1, 2, 4), default=0, help="force this on a GPU"
    )
    bench.add_argument("--json", type=_new_file, metavar="FILE", help="also write the results here")
    bench.add_argument("--plot", type=_image, metavar="FILE", help="also plot the speed-ups here")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments and arguments[0] in lm_commands.COMMANDS:
        return lm_commands.run(arguments[0], arguments[1:])
    options = _parser().parse_args(arguments)
    with mx.stream(mx.cpu if options.cpu else mx.default_device()):
        return int(options.run(options))
