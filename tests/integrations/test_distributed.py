"""A model sharded over two processes. This file is also the program that each of them runs."""

import os
import socket
import sys
from pathlib import Path

import mlx.core as mx
import pytest

from architectures import decode
from helpers import distance
from mlx_fused import accelerate
from small_models import small
from toolchain import ROOT, run


@pytest.mark.parametrize("cache", ["stock", "paged"])
def test_sharded_model_gives_the_logits_of_one_process(tmp_path, cache):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = "from mlx._distributed_utils.launch import main; main()"
    flags = ["--backend", "ring", "--hosts", "127.0.0.1", "-n", 2, "--starting-port", port]
    flags += ["--env", f"PYTHONPATH={os.pathsep.join([str(ROOT / 'tests'), *sys.path[1:]])}"]
    run(
        sys.executable, "-c", launch, *flags, sys.executable, __file__, tmp_path, cache, timeout=120
    )
    with mx.stream(mx.cpu):
        expected = decode(small())[0]
    for rank in range(2):
        result = mx.load(str(tmp_path / f"{rank}.npz"))
        assert result["launches"].item() == 2
        assert distance(result["logits"], expected) < 1e-4 * mx.abs(expected).max().item()


if __name__ == "__main__":
    mx.set_default_device(mx.Device(mx.cpu))
    group, model = mx.distributed.init(strict=True, backend="ring"), small()
    model.shard(group)
    accelerate(model, paged=sys.argv[2] == "paged")
    logits, graph = decode(model)
    launches = graph["RopeCache"]
    mx.savez(str(Path(sys.argv[1], str(group.rank()))), logits=logits, launches=mx.array(launches))
