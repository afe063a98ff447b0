"""Shows that the Metal checks bite: plants one fault at a time in a copy, and runs the tests.

It takes about 20 minutes on two cores. Give parts of the names of some faults to run only those.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from toolchain import ROOT, run

ENTRY, BODY, LANE = (f"kernels/gpu/{name}" for name in ("kernels.metal", "rope.h", "lane.h"))
MOE, LOCATE = "kernels/gpu/moe.h", "kernels/locate.h"
LAUNCHER, PLAN, PRIMITIVE = (
    "csrc/backend/metal.cpp",
    "csrc/rope/plan.cpp",
    "csrc/rope/primitive.cpp",
)

# The file, a text in it, and what takes the place of its first occurrence.
FAULTS = {
    "shader: swapped buffers": (ENTRY, "{positions, slots, block", "{slots, positions, block"),
    "shader: repeated buffer index": (ENTRY, "buffer(kKNorm)", "buffer(kQNorm)"),
    "shader: wrong constant index": (ENTRY, "function_constant(3)", "function_constant(2)"),
    "shader: misnamed entry point": (ENTRY, '"rope_v_"', '"rope_w_"'),
    "shader: wrong dtype": (ENTRY, '"float16", Float16', '"float16", BFloat16'),
    "shader: small threadgroup array": (ENTRY, "rows[2 * kCellsOnMetal]", "rows[kCellsOnMetal]"),
    "shader: 32-bit offset": (
        LOCATE,
        "int64_t(place.block) * pool.block",
        "place.block * uint32_t(pool.block)",
    ),
    "shader: slot off by one": (LOCATE, "if (slot < uint64_t", "if (slot <= uint64_t"),
    "shader: missing barrier": (MOE, "  synchronize_threadgroup();\n", ""),
    "shader: barrier that some threads miss": (BODY, "spare && !norm && !quantize", "spare"),
    "shader: barrier without its flag": ("kernels/gpu/device.h", "mem_threadgroup", "mem_none"),
    "shader: wrong sign": (LANE, "cos, -sin)", "cos, sin)"),
    "shader: read past a table": (LANE, "pairs - 1)", "pairs + 7)"),
    "invalid Metal: double": (MOE, "float total = 0.0f", "double total = 0.0"),
    "invalid Metal: no address space": (BODY, "MF_DEVICE Bits* out =", "Bits* out ="),
    "invalid Metal: missing include": ("kernels/portable.h", "#include <metal_stdlib>\n", ""),
    "invalid Metal: not ASCII": ("kernels/rotation.h", "pi / 4", "\u03c0 / 4"),
    "launcher: constant missing from the key": (
        LAUNCHER,
        "std::to_string(values[i])",
        "std::to_string(i == 3 ? 0 : values[i])",
    ),
    "launcher: constant of the wrong type": (LAUNCHER, "DataTypeUInt", "DataTypeBool"),
    "launcher: output bound as an input": (
        LAUNCHER,
        "if (x && written)",
        "if (x && written && i != 12)",
    ),
    "launcher: unbound buffer": (
        LAUNCHER,
        "encoder.set_input_array(x ? *x : placeholder(), i)",
        "x ? encoder.set_input_array(*x, i) : void(placeholder())",
    ),
    "launcher: arguments at the wrong index": (LAUNCHER, "size()), count)", "size()), count + 1)"),
    "launcher: short grid": (
        LAUNCHER,
        "Size(launch.threadgroups,",
        "Size(std::max(launch.threadgroups, 2u) - 1,",
    ),
    "launcher: readers not bound": (LAUNCHER, "if (x.size() > 0)", "if (x.size() == 0)"),
    "plan: short grid": (
        PLAN,
        "ceil_div(part.items, part.items_per_threadgroup)",
        "part.items / part.items_per_threadgroup",
    ),
    "plan: alignment of a pool ignored": (PLAN, "alignment.add_rows(&pool);", ""),
    "plan: head cut by a threadgroup": (
        PLAN,
        "shares_heads(part) ? plan.threads %",
        "false ? plan.threads %",
    ),
    "plan: too many cells": (PLAN, "cells / plan.threads", "2 * cells / plan.threads"),
    "plan: swapped strides": (
        PLAN,
        "part.in_token = in.strides(axes.token)",
        "part.in_token = in.strides(1)",
    ),
    "plan: split path lacks a buffer": (PRIMITIVE, "bit(kQ) | bit(kQNorm)", "bit(kQ)"),
}

# Quick tests first, since the first failure ends a run.
TESTS = [
    ["tests/ops/test_cases.py", "-k", "emulator"],
    ["tests/emulator/test_metal.py"],
    ["tests/ops/test_large.py", "-k", "emulator"],
]


def first_failure(tree):
    """Builds the copy, and returns the first test that fails there, or None."""
    run("cmake", "--build", tree / "build")
    run("cmake", "--install", tree / "build", "--prefix", tree / "python")
    env = os.environ | {
        "PYTHONPATH": str(tree / "python"),
        "XDG_CACHE_HOME": str(tree / "cache"),
        "MLX_FUSED_REQUIRE_TOOLS": "1",
    }
    for selection in TESTS:
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=line", *selection]
        done = subprocess.run(
            command, cwd=tree, env=env, capture_output=True, text=True, check=False
        )
        if done.returncode:
            found = re.search(r"^(FAILED|ERROR) \S+::(.*)", done.stdout, re.MULTILINE)
            return found[2] if found else f"{selection[0]} ended with {done.returncode}"
    return None


def main(patterns):
    chosen = [name for name in FAULTS if not patterns or any(p in name for p in patterns)]
    missed = []
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
        options = [
            "-DMLX_FUSED_CUDA=OFF",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        run("cmake", "-S", tree, "-B", tree / "build", "-G", "Ninja", *options)
        if failure := first_failure(tree):
            sys.exit(f"The tests fail without any fault: {failure}")
        for name in chosen:
            file, old, new = FAULTS[name]
            good = (tree / file).read_text()
            if old not in good:
                sys.exit(f"{name}: {file} no longer holds {old!r}")
            (tree / file).write_text(good.replace(old, new, 1))
            failure = first_failure(tree)
            (tree / file).write_text(good)
            print(
                f"{'caught' if failure else 'MISSED'}  {name:<42}{(failure or '')[:110]}",
                flush=True,
            )
            missed += [] if failure else [name]
    print(f"{len(chosen) - len(missed)} of {len(chosen)} faults caught")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main(sys.argv[1:])
