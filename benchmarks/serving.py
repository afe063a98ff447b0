"""What `mlx-fused server` and mlx-lm's server compute and hold, for agents on one system prompt.

It counts tokens and bytes, so the models are narrow and random. Both servers have their defaults.
"""

import argparse
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten
from openai import DefaultHttpxClient, OpenAI

import agents

IDLE_PREFIXES, STEPS, ROUNDS = 3000, 500, 15


class Server(NamedTuple):
    client: OpenAI
    process: Any

    def peak(self, model: Any) -> int:
        weights = sum(x.nbytes for _, x in tree_flatten(model.parameters()))
        print(weights, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def stats(self) -> Any:
        return self.client.get("/cache/stats", cast_to=object)


@contextmanager
def serving(package: str, folder: Path, *flags: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags += "--model", folder, "--host", "127.0.0.1", "--port", port
    command = [sys.executable, Path(__file__).with_name("measured_server.py"), package, "server"]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, *map(str, flags)], stderr=log, **pipes) as process,
    ):
        try:
            while process.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            direct = {"http_client": DefaultHttpxClient(trust_env=False), "max_retries": 0}
            url = f"http://127.0.0.1:{port}/v1"
            yield Server(OpenAI(base_url=url, api_key="none", timeout=3600, **direct), process)
        except Exception:
            log.seek(0)
            print(log.read()[-3000:], file=sys.stderr)
            raise
        finally:
            process.kill()


def play(package: str, folder: Path, model: Any, *flags: object) -> tuple[list[Any], float, int]:
    """Returns the turns, the prompt tokens computed for each distinct one, and the peak bytes."""
    with serving(package, folder, *flags) as server:
        turns = agents.run_agents(server.client)
        computed = sum(turn.computed for turn in turns)
        computed += server.stats()["recomputed_tokens"] if package == "mlx_fused" else 0
        distinct = agents.distinct_tokens(turns) - sum(len(turn.reply) for turn in turns)
        return turns, computed / distinct, server.peak(model)


def reuse(name: str, folder: Path, packages: list[str]) -> None:
    model = agents.save_model(name, folder)
    for package in packages:
        turns, computed, peak = play(package, folder, model)
        needed = agents.distinct_tokens(turns) * agents.TOKEN_BYTES
        share = f", {peak / needed:.2f}x the distinct tokens' bytes" if name == "dense" else ""
        print(f"{name}, {package}: computed {computed:.3f}x; peak {peak / 1e6:.1f} MB{share}")
        if (name, package) == ("dense", "mlx_fused"):
            turns, computed, peak = play(package, folder, model, "--kv-memory", needed // 2)
            print(
                f"  with half those bytes: computed {computed:.3f}x; peak {2 * peak / needed:.3f}x "
                f"the budget; log-probabilities within {agents.largest_error(model, turns):.1e}"
            )


def idle_prefixes(folder: Path) -> None:
    """Two servers take turns. So small a model's step is all the host's time."""
    agents.save_model("dense", folder)
    flags = "--prompt-cache-size", 2 * IDLE_PREFIXES

    def ask(server: Server, seed: int, count: int) -> float:
        begun = time.perf_counter()
        agents.ask(server.client, [("user", agents.words(Random(seed), 30))], count)
        return (time.perf_counter() - begun) * 1e3 / count

    with serving("mlx_fused", folder, *flags) as full, serving("mlx_fused", folder) as empty:
        with ThreadPoolExecutor(16) as clients:
            list(clients.map(lambda seed: ask(full, seed, 1), range(IDLE_PREFIXES)))
        assert full.stats()["used_bytes"] >= IDLE_PREFIXES * 30 * agents.TOKEN_BYTES
        times = [[ask(server, 0, STEPS) for server in (full, empty)] for _ in range(ROUNDS)]
    many, none = map(statistics.median, zip(*times, strict=True))
    print(f"a step with {IDLE_PREFIXES} idle prefixes: {many:.2f} ms, {many / none:.2f}x with none")


def main() -> None:
    parts, packages = [*agents.MODELS, "idle"], ["mlx_fused", "mlx_lm"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--servers", nargs="+", choices=packages, default=packages)
    options = parser.parse_args()
    print(mx.device_info()["device_name"])
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            if part == "idle":
                idle_prefixes(Path(folder))
            else:
                reuse(part, Path(folder), options.servers)


if __name__ == "__main__":
    main()
