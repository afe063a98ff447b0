"""Compiles a Metal source for this CPU, as C++ for OpenCL, which has the same address spaces.

Clang then checks most of what Apple's compiler would. What OpenCL accepts and Metal does not is
refused from the syntax tree, which also gives the table of kernels that runtime.cpp includes.
"""

import json
import re
import subprocess
from pathlib import Path

CLANG = "clang++-19"
LANGUAGE = Path(__file__).parent / "language"

DISABLED = [
    *("cl_khr_fp64", "__opencl_c_fp64"),
    *("__opencl_c_program_scope_global_variables", "__opencl_c_device_enqueue"),
]
OPENCL = [
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-nostdinc", "-fexcess-precision=16"),
    *("-Xclang", "-cl-ext=" + ",".join(f"-{name}" for name in DISABLED)),
    *("-ffp-contract=off", "-flax-vector-conversions=none"),
]
# Metal 3.1 is C++14.
WARNINGS = ["-Wall", "-Wextra", "-Wpre-c++17-compat", "-Werror", "-Wno-gnu-line-marker"]

BUILT_INS = (
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
)
ATTRIBUTES = "|".join(("kernel", "host_name", "buffer", "function_constant", *BUILT_INS))


class InvalidMetal(Exception):
    pass


def clang(*arguments):
    done = subprocess.run([CLANG, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise InvalidMetal(done.stderr[-4000:])
    return done.stdout


def respell(text):
    """Rewrites, line for line, what OpenCL lacks in preprocessed Metal."""
    text = re.sub(
        r"\b(constant [\w ]+ (\w+))(?=\s*\[\[function_constant)",
        r'extern \1 __asm("emulator_constant_\2")',
        text,
    )
    text = re.sub(
        rf"\[\[\s*({ATTRIBUTES})\s*(?:\(([^][]*)\))?\s*\]\]",
        lambda m: f'__attribute__((annotate("", "{m[1]}", {m[2] or 0})))',
        text,
    )
    # A threadgroup variable becomes a reference to memory that the runtime owns.
    return re.sub(
        r"\b__local ([\w:<>, ]+) (\w+)((?:\[[^;=]*\])?);",
        lambda m: (
            f"typedef __local {m[1]} {m[2]}_type_{m[3]}; {m[2]}_type_& {m[2]} = "
            f"*({m[2]}_type_*)emulator_threadgroup_memory({m.start()}, sizeof({m[2]}_type_));"
        ),
        text,
    )


def walk(node):
    pending = [node]
    while pending:
        node = pending.pop()
        if node and not node.get("isImplicit"):
            yield node
            pending += reversed(node.get("inner", ()))


def type_of(node):
    spelled = node.get("type", {})
    return spelled.get("desugaredQualType") or spelled.get("qualType", "")


def attributes(node):
    found = (a["inner"] for a in node.get("inner", ()) if a.get("kind") == "AnnotateAttr")
    return dict([re.sub(r'^&"|"\[0\]$', "", part["value"]) for part in parts] for parts in found)


def references(node):
    found = (n.get("referencedDecl") for n in walk(node))
    return {decl["id"]: decl.get("name", "") for decl in found if decl}


class Shader:
    def __init__(self, tree, text):
        self.text = text
        self.nodes = list(walk(tree))
        functions = ("FunctionDecl", "CXXMethodDecl")
        self.functions = {n["id"]: n for n in self.nodes if n.get("kind") in functions}
        self.uses = {key: references(node) for key, node in self.functions.items()}
        self.constants = {n["id"]: n for n in self.nodes if "function_constant" in attributes(n)}

    def refuse(self, node, why):
        before = self.text[: node["range"]["begin"].get("offset", 0)]
        line = self.text[before.rfind("\n") + 1 :].partition("\n")[0]
        raise InvalidMetal(f"{why}, in: {line.strip()}")

    def reached_from(self, key):
        reached = list(self.uses[key])
        for parent in reached:
            reached += self.uses.get(parent, {}).keys() - set(reached)
        return reached

    def check(self):
        for node in self.nodes:
            kind, cast, spelled = node.get("kind", ""), node.get("castKind"), type_of(node)
            if kind.endswith("Decl") or (cast and kind != "ImplicitCastExpr"):
                if re.search(r"__generic[^()]*\(?[*&]", spelled):
                    self.refuse(node, "a pointer or reference has no address space")
                if "long long" in spelled:
                    self.refuse(node, "Metal has no long long")
            if kind in ("GotoStmt", "LambdaExpr") or node.get("name") in ("vertex", "fragment"):
                self.refuse(node, "goto, a lambda, or a name that Metal reserves")
            if kind == "CXXMethodDecl" and node.get("storageClass") != "static":
                self.refuse(node, "a member function needs an address space; make it static")
            if cast == "BitCast" and "*" not in spelled:
                self.refuse(node, "a vector is converted; convert each lane, or use as_type")
            if (
                cast == "FloatingCast"
                and "__bf16" in spelled
                and not node.get("isPartOfExplicitCast")
            ):
                self.refuse(node, "a conversion to bfloat is implicit")
        for key, node in self.functions.items():
            if key in self.reached_from(key):
                self.refuse(node, "Metal has no recursion")
            if "kernel" in attributes(node):
                if not type_of(node).startswith("void "):
                    self.refuse(node, "a kernel must return void")
            elif "emulator_threadgroup_memory" in self.uses[key].values():
                self.refuse(node, "threadgroup variables must be declared in the kernel")

    def arguments(self, kernel):
        """The buffer indices that a kernel declares, and the arguments of a call to it."""
        indices, arguments = [], []
        for parameter in (p for p in kernel["inner"] if p["kind"] == "ParmVarDecl"):
            name, value = next(iter(attributes(parameter).items()), ("", ""))
            if name == "buffer" and re.search(r"__(global|constant).*[*&]", type_of(parameter)):
                if value in indices or not 0 <= int(value) <= 30:
                    self.refuse(parameter, f"buffer index {value} is repeated or outside 0 to 30")
                indices.append(value)
                arguments.append(f"buffers[{value}]")
            elif name in BUILT_INS and type_of(parameter).endswith("unsigned int"):
                arguments.append(f"t.{name}")
            else:
                self.refuse(parameter, "expected a device or constant buffer, or a uint built-in")
        return indices, arguments

    def table(self):
        declarations = [
            re.sub(r"\b(const|__constant)\b", "", type_of(n)) + f" emulator_constant_{n['name']};"
            for n in self.constants.values()
        ]
        entries = {}
        for key, kernel in self.functions.items():
            own = attributes(kernel)
            if "kernel" not in own or "mangledName" not in kernel:
                continue
            name, symbol = json.dumps(own.get("host_name", kernel["name"])), kernel["mangledName"]
            if name in entries:
                self.refuse(kernel, f"two kernels are named {name}")
            indices, arguments = self.arguments(kernel)
            used = (self.constants[k] for k in self.reached_from(key) if k in self.constants)
            constants = ", ".join(
                "{{{0}, &emulator_constant_{1}, sizeof emulator_constant_{1}}}".format(
                    attributes(constant)["function_constant"], constant["name"]
                )
                for constant in used
            )
            call = f"call({', '.join([symbol, *arguments])})"
            run = f"[]([[maybe_unused]] const Thread& t) {{ {call}; }}"
            declarations.append(f"void {symbol}();")
            entries[name] = f"{{{name}, {{{{{', '.join(indices)}}}, {{{constants}}}, {run}}}}},"
        return "\n".join(
            [
                'extern "C" {',
                *declarations,
                "}",
                "static const std::map<std::string, Kernel> kernels = {",
                *entries.values(),
                "};\n",
            ]
        )


def translate(shader, folder):
    """Checks a shader, and writes shader.cl and kernels.inc. No project header is on the path."""
    metal = ["-D__METAL__", "-D__METAL_VERSION__=310", f"-I{LANGUAGE}"]
    text = respell(clang(*OPENCL, *metal, "-include", "metal_builtins.h", "-E", shader))
    source = folder / "shader.cl"
    source.write_text(text)
    tree = clang(*OPENCL, *WARNINGS, "-fsyntax-only", "-Xclang", "-ast-dump=json", source)
    checked = Shader(json.loads(tree), text)
    checked.check()
    (folder / "kernels.inc").write_text(checked.table())
    return source
