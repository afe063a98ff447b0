"""A model that two processes share. This file is also the program that each of them runs."""

import faulthandler
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from architectures import decode
from helpers import distance
from mlx_fused import accelerate
from small_models import small, tokens
from toolchain import ROOT
from versions import skip_old_mlx_lm


def with_kv_bits(model):
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0}
    steps = generate_step(mx.arange(40), model, mx.default_stream(mx.cpu), max_tokens=3, **options)
    return mx.stack([logprobs for _, logprobs in steps])


def in_two_chunks(model):
    """Nothing is evaluated between them, so only the cache keeps the first one's send alive."""
    cache = make_prompt_cache(model)
    model(tokens(1, 8), cache=cache)
    return model(tokens(1, 8, 1), cache=cache)


def sharded(group, paged):
    (model := small()).shard(group)
    accelerate(model, paged=paged)
    logits, graph = decode(model)
    assert graph["RopeCache"] == 2
    return [logits]


def pipelined(group, paged):
    (model := small("qwen2")).model.pipeline(group)
    assert len(accelerate(model, paged=paged).fused) == 1
    return [in_two_chunks(model), with_kv_bits(model)]


def in_one_process(how):
    if how == "sharded":
        return [decode(small())[0]]
    return [in_two_chunks(small("qwen2")), with_kv_bits(small("qwen2"))]


def two_free_ports():
    """The first of them. The one after a free port is often a client's that has just closed."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe, suppress(OSError, OverflowError):
            port = probe.getsockname()[1]
            with socket.create_server(("127.0.0.1", port + 1)):
                return port


@pytest.mark.parametrize("cache", ["stock", "paged"])
@pytest.mark.parametrize(
    "how", ["sharded", pytest.param("pipelined", marks=skip_old_mlx_lm("cannot pipeline Qwen2"))]
)
@pytest.mark.long
def test_model_gives_the_logits_of_one_process(tmp_path, how, cache):
    launch = "from mlx._distributed_utils.launch import main; main()"
    flags = [
        "--backend",
        "ring",
        "--hosts",
        "127.0.0.1",
        "-n",
        2,
        "--starting-port",
        two_free_ports(),
    ]
    flags += ["--env", f"PYTHONPATH={os.pathsep.join([str(ROOT / 'tests'), *sys.path[1:]])}"]
    program = sys.executable, __file__, tmp_path, how, cache
    command = [sys.executable, "-c", launch, *map(str, [*flags, *program])]
    subprocess.run(command, check=True, timeout=120)  # It ends with 0 even if a rank fails.
    with mx.stream(mx.cpu):
        expected = in_one_process(how)
    for rank in range(2):
        results = mx.load(str(tmp_path / f"{rank}.npz"))
        for index, right in enumerate(expected):
            assert distance(results[f"arr_{index}"], right) < 1e-3 * mx.abs(right).max().item()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(60, exit=True)
    mx.set_default_device(mx.Device(mx.cpu))
    folder, how, cache = sys.argv[1:]
    group = mx.distributed.init(strict=True, backend="ring")
    mx.savez(str(Path(folder, str(group.rank()))), *globals()[how](group, cache == "paged"))
    mx.synchronize()  # Neither rank leaves while the other needs it.
