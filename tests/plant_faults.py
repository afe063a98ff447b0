"""Shows that the tests bite: plants one fault at a time in a copy, and runs the tests.

It takes over half an hour on two cores. Give parts of the names of some faults to run only those.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from toolchain import ROOT, run

ENTRY, BODY, LANE = (f"kernels/rope/{name}" for name in ("kernels.metal", "gpu.h", "lane.h"))
CONSTANTS, DEVICE = "kernels/common/entry.metal", "kernels/common/gpu/device.h"
MOE, ADDRESS = "kernels/moe/gpu.h", "kernels/paged/address.h"
LAUNCHER, PIPELINES = "csrc/backend/metal.cpp", "csrc/backend/metal_shaders.cpp"
PLAN, PRIMITIVE = "csrc/ops/rope/plan.cpp", "csrc/ops/rope/primitive.cpp"

KEY_TILE, ATTEND, MERGE, TASKS = (
    f"kernels/attention/{name}.h" for name in ("key_tile", "gpu", "gpu_merge", "tasks")
)
FRAGMENT, ROWS = "kernels/common/gpu/fragment.h", "kernels/paged/gpu_read.h"
ATTENTION_PLAN = "csrc/ops/attention/passes.cpp"
EXPERTS, DOT, PIECES = (f"kernels/experts/{name}.h" for name in ("gpu", "gpu_dot", "pieces"))
ROUTER, DELTA, GATES = "kernels/router/gpu.h", "kernels/delta/gpu.h", "kernels/delta/gates.h"
TERM = "csrc/mlx_compat/term.cpp"
RULES, PAGED = "csrc/accelerate/", "python/mlx_fused/_integrations/mlx_lm/paged/"
ROTATION, ATTENTION = f"{RULES}rules/rotation.h", f"{RULES}rules/attention.cpp"
LATENT = f"{RULES}rules/latent.h"

BARRIER = "  synchronize_threadgroup();\n"
SIMD_SUM = "squares = sum_over_simdgroup(squares);"

# The file, a text in it, and what takes the place of its first occurrence.
FAULTS = {
    "shader: buffer in the wrong field": (ENTRY, "rope::kK, k)", "rope::kK, v)"),
    "shader: repeated buffer index": (ENTRY, "rope::kKNorm", "rope::kQNorm"),
    "shader: wrong constant index": (CONSTANTS, "function_constant(3)", "function_constant(2)"),
    "shader: swapped constants": (ENTRY, "constant_1, constant_2", "constant_2, constant_1"),
    "shader: misnamed entry point": (ENTRY, '"rope"', '"ropes"'),
    "shader: wrong dtype": (CONSTANTS, "function<Float16", "function<BFloat16"),
    "shader: absent buffer is written": (BODY, "if (to.writes_out)", "if (true)"),
    "shader: 32-bit offset": (
        ADDRESS,
        "int64_t(place.block) * pool.block",
        "place.block * uint32_t(pool.block)",
    ),
    "shader: slot off by one": (ADDRESS, "if (slot < uint64_t", "if (slot <= uint64_t"),
    "shader: missing barrier": (MOE, BARRIER, ""),
    "shader: barrier that some threads miss": (
        BODY,
        "spare && !options.norm && !options.quantize",
        "spare",
    ),
    "shader: barriers in two branches": (
        MOE,
        BARRIER,
        f"if (tid % 2) {{{BARRIER}}} else {{{BARRIER}}}",
    ),
    "shader: barrier without its flag": (DEVICE, "mem_threadgroup", "mem_none"),
    "shader: sum that some lanes miss": (MOE, SIMD_SUM, f"if (begin < a.width) {SIMD_SUM}"),
    "shader: sums in two branches": (
        MOE,
        SIMD_SUM,
        f"if (tid % 2) {{{SIMD_SUM}}} else {{{SIMD_SUM}}}",
    ),
    "shader: unwritten threadgroup memory": (
        MOE,
        "kSimdWidth] = squares",
        "kSimdWidth] += squares",
    ),
    "shader: one bias for a thread's heads": (
        BODY,
        "int64_t(item.head + h *",
        "int64_t(item.head + 0 *",
    ),
    "shader: wrong sign": (LANE, "cos, -sin)", "cos, sin)"),
    "shader: read past a table": (LANE, "dims / 2 - 1)", "dims / 2 + 7)"),
    "attention: CUDA's lanes": (
        FRAGMENT,
        "lane / 16 * 4 + lane / 2 % 4, lane / 8 % 2 * 2 + lane % 2",
        "lane / 4, lane % 4",
    ),
    "attention: wrong bit for a row": (FRAGMENT, "kRowBit1 = 4", "kRowBit1 = 8"),
    "attention: swapped operands": (FRAGMENT, "(upper, a, b, upper)", "(upper, b, a, upper)"),
    "attention: no barrier after the votes": (KEY_TILE, BARRIER, ""),
    "attention: no barrier before the values": (ATTEND, f"    }}\n  {BARRIER}", "    }\n"),
    "attention: no barrier between merges": (MERGE, f"  {BARRIER}  }}\n", "  }\n"),
    "attention: one set of row offsets": (ATTEND, "tile % 2 *", "tile % 1 *"),
    "attention: only some lanes vote": (
        KEY_TILE,
        "passed = any_in_simdgroup(passed)",
        "passed = passed || any_in_simdgroup(passed)",
    ),
    "attention: sums are not rescaled": (
        KEY_TILE,
        "state.sums[f][i / 2].at[i % 2] *= rescale",
        "(void)f",
    ),
    "attention: unseen rows are read": (
        TASKS,
        "key < task.keys.end ? key",
        "key <= task.keys.end ? key",
    ),
    "attention: window off by one": (
        TASKS,
        "clamped(end - a.window,",
        "clamped(end - a.window + 1,",
    ),
    "attention: unwritten scratch is merged": (
        MERGE,
        "spans_of(a, sequence).count}",
        "spans_of(a, sequence).count + 1}",
    ),
    "attention: scale of the wrong row": (ROWS, "{scales[k % 2][k / 2]", "{scales[k % 2][k / 4]"),
    "attention: qv with K's order of rows": (ATTEND, "offset_index_across(row), 0)", "row, 0)"),
    "attention: qv with the first tile": (ATTEND, "for_qv(for_tile(w, tile))", "for_qv(w)"),
    "attention: qv has no room": (ATTENTION_PLAN, "a.v_size, a.v_pool.bits, itemsize)", "1, 0, 4)"),
    "scratch: MLX takes it for a temporary": ("csrc/backend/scratch.h", "keeper_of(x)", "*x"),
    "attention: too little scratch": (ATTENTION_PLAN, "queries) + queries)", "queries) - 1)"),
    "copy_blocks: block past the pool": (
        "kernels/blocks/args.h",
        "target < g.blocks",
        "target <= g.blocks",
    ),
    "router: no barrier before the choice": (
        ROUTER,
        "  synchronize_threadgroup();\n\n  if (a.settings.groups",
        "  if (a.settings.groups",
    ),
    "router: an expert is chosen again": (ROUTER, "keys[expert] = 0;", ""),
    "router: epsilon is dropped": ("kernels/router/scores.h", "sum + a.settings.eps", "sum"),
    "experts: index past the end": (PIECES, "index) < a.experts", "index) <= a.experts"),
    "experts: a code across two words": (PIECES, "count > 32 ?", "count > 36 ?"),
    "experts: padding is not zeroed": (EXPERTS, "value : 0.0f;", "value : Scalar::nan();"),
    "experts: no barrier after the sums": (EXPERTS, BARRIER, ""),
    "experts: a bias for every piece": (EXPERTS, " && owner.piece == 0", ""),
    "experts: nvfp4 with one scale": (DOT, "g > 0 && tile.count", "g > 1 && tile.count"),
    "linear: stripes are not whole": (PIECES, "+ height - 1) / height * height", ")"),
    "linear: a turn is skipped": (EXPERTS, "tile.piece += threads", "tile.piece += 2 * threads"),
    "linear: two outputs are one": (EXPERTS, "b.out[2] : b.out[3]", "b.out[2] : b.out[2]"),
    "linear: the squares are weighted": (
        EXPERTS,
        "x.at[i], x.at[i], sq",
        "x.at[i], weights.at[i], sq",
    ),
    "linear: the squares overlap the sums": (
        EXPERTS,
        "partial + threads / kSimdWidth * kRows",
        "partial + kRows",
    ),
    "linear: the norm is kept in part": (
        EXPERTS,
        "first += a.tiles.value",
        "first += 2 * a.tiles.value",
    ),
    "linear: a residual for every result": (PIECES, " || role != 0", " || role > 3"),
    "delta: no barrier before the norm": (
        DELTA,
        "    synchronize_threadgroup();\n    finish",
        "    finish",
    ),
    "delta: each pass starts afresh": (DELTA, "pass.first == 0 && !a", "!a"),
    "delta: masked tokens enter the window": (GATES, "while (place >= 0 &&", "while (false &&"),
    "delta: wrong key head": (GATES, "own / share,", "own % a.settings.key_heads,"),
    "invalid Metal: double": (MOE, "float total = 0.0f", "double total = 0.0"),
    "invalid Metal: no address space": (BODY, "MF_SHARED Bits* row =", "Bits* row ="),
    "invalid Metal: reserved name": (MOE, "float total = 0.0f", "float quad = 0.0f, total = quad"),
    "invalid Metal: missing include": (
        "kernels/common/portable.h",
        "#include <metal_stdlib>\n",
        "",
    ),
    "invalid Metal: not ASCII": ("kernels/rope/angles.h", "pi / 4", "\u03c0 / 4"),
    "launcher: constant missing from the key": (
        PIPELINES,
        "std::to_string(key.constants[i])",
        "std::to_string(i == 3 ? 0 : key.constants[i])",
    ),
    "launcher: constant of the wrong type": (PIPELINES, "DataTypeUInt", "DataTypeBool"),
    "launcher: pipeline looked up each time": (
        PIPELINES,
        "return found->second",
        "return make_pipeline(key, launch.family)",
    ),
    "launcher: output bound as an input": (
        LAUNCHER,
        "if (binding.written)",
        "if (binding.written && index != 15)",
    ),
    "launcher: unbound buffer": (
        LAUNCHER,
        "if (launch.bindings[i].array)",
        "if (launch.bindings[i].array && i != 10)",
    ),
    "launcher: arguments at the wrong index": (LAUNCHER, "size()), count)", "size()), count + 1)"),
    "launcher: short grid": (LAUNCHER, "Size(size.x,", "Size(std::max(size.x, 2u) - 1,"),
    "launcher: odd length of threadgroup memory": (LAUNCHER, "+ 15) / 16 * 16", "+ 3) / 4 * 4"),
    "launcher: threadgroup memory left set": (LAUNCHER, "_length(0, 0)", "_length(0, 1)"),
    "launcher: readers not bound": (LAUNCHER, "if (x.size() > 0)", "if (x.size() == 0)"),
    "launcher: pools count towards a commit": (LAUNCHER, "if (binding.is_pool)", "if (index < 0)"),
    "plan: short grid": (
        PLAN,
        "ceil_div(part.items, part.items_per_threadgroup)",
        "part.items / part.items_per_threadgroup",
    ),
    "plan: alignment of a pool ignored": (PLAN, "alignment.add_rows(pool.rows);", ""),
    "plan: head cut by a threadgroup": (
        PLAN,
        "shares_heads(part) ? plan.threads %",
        "false ? plan.threads %",
    ),
    "plan: too much threadgroup memory": (
        PLAN,
        "backend.max_threadgroup_bytes() / (",
        "2 * backend.max_threadgroup_bytes() / (",
    ),
    "plan: too little threadgroup memory": (
        PLAN,
        "= cells * cell_bytes(part)",
        "= cells * cell_bytes(part) / 2",
    ),
    "plan: swapped strides": (
        PLAN,
        "part.in_token = in.strides(axes.token)",
        "part.in_token = in.strides(1)",
    ),
    "plan: split path lacks a buffer": (PRIMITIVE, "bit(kQ) | bit(kQNorm)", "bit(kQ)"),
    "rule: a broadcast along any axis": (TERM, "if (has_ended && own != 1)", "if (false)"),
    "rule: any cast is skipped": (
        TERM,
        "(to == mx::float32 || to == own)",
        "is_float(to) && own == own",
    ),
    "rule: a shared expert of any input": (f"{RULES}rules/experts.cpp", "first.input == x", "true"),
    "rule: ties go the other way": (
        "kernels/router/cpu.h",
        "a.experts, s.later_wins)",
        "a.experts, !s.later_wins)",
    ),
    "rule: heads and sequences are mixed up": (
        f"{RULES}rules/head_products.cpp",
        "mx::swapaxes(x, 0, 1, s)",
        "x",
    ),
    "rule: uneven clamps": (f"{RULES}rules/activation.h", "low == -f.up_limit && ", ""),
    "rule: two epsilons for Q and K": (
        f"{RULES}rules/gated_delta.cpp",
        " || norms[part]->eps != norms[0]->eps",
        "",
    ),
    "bookkeeping: replay ignores the model": (
        f"{PAGED}../replay/replayer.py",
        "contents.fingerprint, ",
        "",
    ),
    "bookkeeping: replay trusts one end": (
        f"{PAGED}../replay/trace.py",
        "first.tape.is_same",
        "last.tape.is_same",
    ),
    "bookkeeping: replay writes a shared block": (
        f"{PAGED}../replay/step.py",
        "[*map(indices.unshared, lane.pools())]",
        "lane.pools()",
    ),
    "bookkeeping: a stale history": (
        f"{PAGED}history.py",
        "all(map(is_, history.states, cache.cache))",
        "is_",
    ),
    "bookkeeping: too short a history": (f"{PAGED}history.py", "[1:]) >= MARGIN", "[1:]) >= 2"),
    "rule: offsets are not compared": (ROTATION, "== other.call.first_position", ">= 0"),
    "rule: angles are not compared": (ROTATION, "== other.rotary.angles.id()", "!= 0"),
    "rule: epsilons are not compared": (ROTATION, "->eps == before->eps", "->eps > 0"),
    "rule: weights after RoPE are lost": (ROTATION, "return !after.weight &&", "return"),
    "rule: gain on the wrong features": (
        "csrc/mlx_compat/graph.cpp",
        "count == x.shape(3)",
        "true",
    ),
    "rule: a write with gaps": (
        "csrc/mlx_compat/graph.cpp",
        "strides[i] != 1 && size > 1",
        "false",
    ),
    "rule: a node waits for itself": (f"{RULES}graph.h", "return open.empty() ?", "return true ?"),
    "rule: a held node is emptied": (
        "csrc/mlx_compat/buffers.h",
        "holders_of(node) == 1",
        "holders_of(node) <= 2",
    ),
    "rule: any mask is causal": (
        f"{RULES}rules/masks.h",
        "same_graph(mask, *as_array(made))",
        "made.is_valid()",
    ),
    "rule: MLA's scales are not compared": (
        LATENT,
        "!= float_of(mx::array(float(scale),",
        "== float_of(mx::array(9.0f,",
    ),
    "rule: MLA's keys from other latents": (LATENT, "id() != found.latents->id()", "id() == 0"),
    "rule: a bias of any shape": (
        "csrc/mlx_compat/graph.h",
        "shape(0) == x.shape(-1)",
        "size() > 0",
    ),
    "rule: window_size is ignored": (ATTENTION, "size != -1)", "size < -1)"),
    "rule: padding is ignored": (ATTENTION, "mask->padding ? &*", "false ? &*"),
    "bookkeeping: a shared block is not copied": (
        f"{PAGED}sequences.py",
        " and last.filled == fill",
        "",
    ),
    "bookkeeping: leases end at once": (
        f"{PAGED}leases.py",
        "if not all(map(ext.is_unused, one[:2]))",
        "if False",
    ),
    "bookkeeping: a step is not undone": (f"{PAGED}step.py", "cache.__dict__ = state", "pass"),
    "bookkeeping: padding is written": (f"{PAGED}indices.py", "[-1] * (tokens", "[0] * (tokens"),
    "bookkeeping: padded prompts run together": (
        f"{PAGED}batches.py",
        "batch.quotas is not None or",
        "",
    ),
    "bookkeeping: a trim breaks a window": (
        f"{PAGED}sequences.py",
        "tokens - (self.window or 0) >= first",
        "tokens >= first",
    ),
    "bookkeeping: no room is left to resize": (
        f"{PAGED}budget.py",
        "total + max(",
        "total + 0 * max(",
    ),
    "bookkeeping: kept states are not counted": (
        f"{PAGED}budget.py",
        "self.limit - self.state_bytes() - beside",
        "self.limit - beside",
    ),
    "bookkeeping: a prefix ends past its state": (
        f"{PAGED}prefixes/tree.py",
        "(node.state and length == node.end)",
        "node.state",
    ),
    "bookkeeping: a shared recent block is not copied": (
        f"{PAGED}indices.py",
        "written[4:6] * bool(advance.recent_copies)",
        "[]",
    ),
    "bookkeeping: a trim leaves the recent keys": (
        f"{PAGED}sequences.py",
        "recent=recent_until(self.recent, length)",
        "recent=self.recent",
    ),
    "bookkeeping: a prefix loses its recent keys": (
        f"{PAGED}prefixes/layers.py",
        "recent.get(lane)",
        "None",
    ),
    "shader: recent keys are attended to twice": (
        "kernels/attention/tasks.h",
        "keys.end -= smaller(a.left_to_prior,",
        "keys.end -= smaller(a.left_to_prior / 2,",
    ),
    "shader: the merge drops the recent keys": (
        "kernels/attention/gpu_merge.h",
        "a.batch.left_to_prior != 0",
        "false",
    ),
    "shader: a query lacks its transform": (
        "kernels/attention/gpu.h",
        "  hadamard_within<8>(sums);\n",
        "",
    ),
    "shader: alternate bytes stay out of order": (
        "kernels/attention/gpu.h",
        "&& f % 4 >= 2",
        "&& f % 4 > 2",
    ),
    "shader: scales from the wrong rows": (
        "kernels/common/gpu/fragment.h",
        "coord.row % 4 < 2 ? first : second",
        "first",
    ),
    "shader: a part's terms are dropped": (
        "kernels/common/gpu/fragment.h",
        "return x + from_lane_xor(x, kPartBit1);",
        "return x;",
    ),
    "shader: a wrong sign in the transform": (
        "kernels/paged/hadamard.h",
        "0x96696996u",
        "0x69966996u",
    ),
    "shader: a recent slot is not checked": (
        "kernels/rope/locate.h",
        "slot >= a.recent_capacity",
        "a.recent_capacity == 0",
    ),
    "bookkeeping: a window with a gap is reused": (
        f"{PAGED}prefixes/tree.py",
        "first * BLOCK_SIZE > max(length - (window or length), 0)",
        "first * BLOCK_SIZE > length",
    ),
}

# Quick tests first, since the first failure ends a run.
METAL_TESTS = [
    ["tests/ops/test_cases.py", "-k", "emulator"],
    ["tests/emulator/test_metal.py"],
    ["tests/ops/test_attention.py", "-k", "emulator"],
    ["tests/ops/test_large.py", "-k", "emulator"],
]
RULE_TESTS = [
    [f"tests/integrations/{name}.py", "-k", "not emulator"]
    for name in (
        "test_expert_rules",
        "test_delta_rule",
        "test_rules",
        "paged/test_latent",
        "test_takeover",
    )
]
PAGED_TESTS = [["tests/integrations/paged", "-k", "not emulator"]]


def tests_for(name):
    return {"rule": RULE_TESTS, "bookkeeping": PAGED_TESTS}.get(name.split(":")[0], METAL_TESTS)


def first_failure(tree, tests):
    """Builds the copy, and returns the first test that fails there, or None."""
    run("cmake", "--build", tree / "build")
    run("cmake", "--install", tree / "build", "--prefix", tree / "python")
    env = os.environ | {
        "PYTHONPATH": str(tree / "python"),
        "XDG_CACHE_HOME": str(tree / "cache"),
        "MLX_FUSED_REQUIRE_TOOLS": "1",
    }
    for selection in tests:
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=line", *selection]
        try:
            done = subprocess.run(
                command, cwd=tree, env=env, capture_output=True, text=True, check=False, timeout=900
            )
        except subprocess.TimeoutExpired:
            return f"{selection[0]} hangs"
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
        selections = dict.fromkeys(tuple(one) for name in chosen for one in tests_for(name))
        if failure := first_failure(tree, selections):
            sys.exit(f"The tests fail without any fault: {failure}")
        for name in chosen:
            file, old, new = FAULTS[name]
            good = (tree / file).read_text()
            if old not in good:
                sys.exit(f"{name}: {file} no longer holds {old!r}")
            (tree / file).write_text(good.replace(old, new, 1))
            failure = first_failure(tree, tests_for(name))
            (tree / file).write_text(good)
            print(
                f"{'caught' if failure else 'MISSED'}  {name:<52}{(failure or '')[:110]}",
                flush=True,
            )
            missed += [] if failure else [name]
    print(f"{len(chosen) - len(missed)} of {len(chosen)} faults caught")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main(sys.argv[1:])
