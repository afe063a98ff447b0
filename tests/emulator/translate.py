"""Compiles a Metal source for this CPU, as C++ for OpenCL, which has the same address spaces.

Clang then checks most of what Apple's compiler would, and rules.py checks more.
"""

import json
import re
import subprocess
from pathlib import Path

from .paths import record_paths
from .respell import respell
from .rules import check
from .table import table
from .tree import LANGUAGE, InvalidMetal, Shader

CLANG = "clang++-19"
HERE = Path(__file__).parent

DISABLED = [
    *("cl_khr_fp64", "__opencl_c_fp64"),
    *("__opencl_c_program_scope_global_variables", "__opencl_c_device_enqueue"),
]
OPENCL = [
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-nostdinc", "-fexcess-precision=16"),
    *("-Xclang", "-cl-ext=" + ",".join(f"-{name}" for name in DISABLED)),
    *("-ffp-contract=off", "-flax-vector-conversions=none"),
]
METAL = [
    *("-D__METAL__", "-D__METAL_VERSION__=310"),
    *(f"-I{LANGUAGE}", "-include", "metal_builtins.h"),
]
# Metal 3.1 is C++14.
WARNINGS = ["-Wall", "-Wextra", "-Wpre-c++17-compat", "-Werror", "-Wno-gnu-line-marker"]
UNOPTIMISED_IR = ["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-fno-discard-value-names"]


def clang(*arguments):
    done = subprocess.run([CLANG, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise InvalidMetal(done.stderr[:4000])
    return done.stdout


def translate(shader, folder, options=()):
    """Checks a shader, and writes shader.cl and kernels.cpp. No project header is on the path."""
    text = respell(clang(*OPENCL, *METAL, *options, "-E", shader))
    source = folder / "shader.cl"
    source.write_text(text)
    tree = clang(*OPENCL, *WARNINGS, "-fsyntax-only", "-Xclang", "-ast-dump=json", source)
    parsed = Shader(json.loads(tree), text)
    check(parsed)
    (folder / "kernels.cpp").write_text(table(parsed))


def compile_shader(shader, folder, flags, options=()):
    """Returns the object files of a shader. `options` go to the preprocessor."""
    translate(shader, folder, options)
    # The pattern is NaN in a float.
    poison = "-ftrivial-auto-var-init=pattern"
    module = clang(*OPENCL, *flags, *UNOPTIMISED_IR, poison, "-w", folder / "shader.cl", "-o", "-")
    # A reference may be an absent argument, which the optimiser must not read ahead of its test.
    module = re.sub(r" dereferenceable\(\d+\)", "", module)
    # Inlining everything into each kernel makes the build many times slower.
    module = module.replace(" alwaysinline ", " ")
    (folder / "shader.ll").write_text(record_paths(module))
    clang(*flags, "-c", folder / "shader.ll", "-o", folder / "shader.o")
    clang(*flags, f"-I{HERE}", "-c", folder / "kernels.cpp", "-o", folder / "kernels.o")
    return [folder / "shader.o", folder / "kernels.o"]
