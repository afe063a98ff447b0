"""Finds and runs the tools that some tests need, and caches what they build."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import pytest

ROOT = Path(__file__).resolve().parents[1]
MLX_ROOT = Path(mx.__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx-fused-tests"

LLVM = "apt-get install clang-19 lld-19 libclang-rt-19-dev"


def missing(reason):
    """Skips the test, or fails it where .ci/run has installed everything."""
    if os.environ.get("MLX_FUSED_REQUIRE_TOOLS"):
        pytest.fail(reason)
    pytest.skip(reason)


def require(*programs, how):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("this check of other platforms runs on x86-64 Linux only")
    for program in programs:
        if not shutil.which(program):
            missing(f"{program} is not installed; get it with: {how}")


def run(*command, **options):
    """The output of a command that has to succeed."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        output = (done.stdout + done.stderr)[-6000:]
        raise RuntimeError(f"{' '.join(words)[:300]} ended with {done.returncode}:\n{output}")
    return done.stdout


def python(code, *arguments, env=None):
    """Runs code in a new interpreter that can import the tests' helpers."""
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | (env or {})
    return run(sys.executable, "-c", code, *arguments, env=env)


def source_digest(*folders):
    digest = hashlib.sha256(f"{MLX_ROOT} {mx.__version__}".encode())
    for path in sorted(path for folder in folders for path in (ROOT / folder).rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def cached_folder(name, fill):
    """A folder that `fill(scratch, final)` fills once. Several processes may race to do so."""
    final = CACHE / name
    if not final.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            folder = Path(scratch, name)
            folder.mkdir()
            fill(folder, final)
            try:
                folder.rename(final)
            except OSError:
                if not final.exists():
                    raise
    return final


def unpacked_wheels(name, *requirements, platform_tag=None):
    """Wheels, perhaps for another platform, unpacked without their dependencies."""

    def fill(folder, final):
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"]
        target = ["--platform", platform_tag] if platform_tag else []
        run(*pip, "--no-compile", *target, "--target", folder, *requirements)

    return cached_folder(name, fill)


def downloaded(name, *arguments):
    """Packages in a folder of their own, so that they do not change the environment."""

    def fill(folder, final):
        pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:"]
        run(*pip, "--target", folder, *arguments)

    try:
        return cached_folder(name, fill)
    except RuntimeError as error:
        missing(f"{name} could not be downloaded: {error}")
