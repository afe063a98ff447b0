"""Writes python/mlx_fused/_ext.pyi from the bindings of the installed extension."""

import sys

from nanobind.stubgen import StubGen

from mlx_fused._extension import ext
from toolchain import ROOT, run

STUB = ROOT / "python/mlx_fused/_ext.pyi"


def generate():
    generator = StubGen(ext, include_docstrings=False)
    generator.put(ext)
    return "# Generated from the bindings by ./dev stubs.\n\n" + generator.get()


if __name__ == "__main__":
    STUB.write_text(generate())
    for command in (["check", "--select=I", "--fix"], ["format"]):
        run(sys.executable, "-m", "ruff", *command, STUB)
