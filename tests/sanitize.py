"""Runs the self-test under each of compute-sanitizer's tools, or under those that are named."""

import os
import shutil
import subprocess
import sys

import mlx.core as mx

TOOLS = ("memcheck", "racecheck", "synccheck")

# A recycled buffer can be larger than its array, and would hide an overrun.
SELFTEST = """
import mlx.core as mx
from mlx_fused._tools.cli import main
mx.set_cache_limit(0)
raise SystemExit(main(["selftest"]))
"""


def is_clean(tool):
    print(f"\n{tool}", flush=True)
    # Only our kernels are checked. MLX itself makes calls that it expects to fail.
    options = ["--kernel-name", "kns=mlx_fused", "--report-api-errors", "no"]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *options]
    environment = os.environ | {"MLX_USE_CUDA_GRAPHS": "0"}
    done = subprocess.run([*command, sys.executable, "-c", SELFTEST], env=environment, check=False)
    return done.returncode == 0


def main(tools):
    if not mx.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU, and MLX's CUDA build.")
    if not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
    if failed := [tool for tool in tools or TOOLS if not is_clean(tool)]:
        sys.exit(f"Not clean: {', '.join(failed)}")
    print("\nAll clean.")


if __name__ == "__main__":
    main(sys.argv[1:])
