"""Checks the kernels' parameters, and writes the table of kernels that kernel.h declares."""

import json
import re
from itertools import count

from .respell import INDICES, POSITIONS
from .tree import attributes, references, type_of, walk

SPACES = {"buffer": "__(global|constant)", "threadgroup": "__local"}
CONSTANT_TYPES = ("bool", "int", "unsigned int", "float")


def unqualified(node):
    return re.sub(r"\b(const|__constant|__private)\b", "", type_of(node)).strip()


def components(parameter):
    """How many a uint, uint2 or uint3 has, and 0 for any other type."""
    found = re.fullmatch(
        r"(?:unsigned int|uint)(?:.*ext_vector_type\(([23])\)+)?", unqualified(parameter)
    )
    return int(found[1] or 1) if found else 0


def presence(shader, parameter):
    """An expression for whether a pipeline has this parameter."""
    if "optional" not in attributes(parameter):
        return "true"
    flags = references(parameter).keys() & shader.constants.keys()
    if not flags:
        shader.refuse(parameter, "an optional parameter must name a function constant")
    return f"emulator_constant_{shader.constants[flags.pop()]['name']}"


def with_indices(declared):
    """Each parameter and its attributes. A pointer with no index takes the first that is free."""
    found = [attributes(parameter) for parameter in declared]
    for parameter, own in zip(declared, found, strict=True):
        if not own.keys() - {"optional"}:
            name = "threadgroup" if "__local" in type_of(parameter) else "buffer"
            taken = {int(other[name]) for other in found if name in other}
            own[name] = next(index for index in count() if index not in taken)
        yield parameter, own


def parameters(shader, kernel):
    """The expressions for a kernel's pointers, and the arguments of a call to it."""
    pointers, arguments, bound, widths = [], [], set(), set()
    for parameter, own in with_indices([p for p in kernel["inner"] if p["kind"] == "ParmVarDecl"]):
        name = next((name for name in own if name != "optional"), "")
        width = components(parameter)
        if name in SPACES and re.search(rf"{SPACES[name]}.*[*&]", type_of(parameter)):
            index = int(own[name])
            if (name, index) in bound or not 0 <= index <= 30:
                shader.refuse(parameter, f"{name} index {index} is repeated or outside 0 to 30")
            bound.add((name, index))
            arguments.append(f"pointers[{len(pointers)}]")
            pointers.append(f"{name}_argument(dispatch, {index}, {presence(shader, parameter)})")
        elif name in POSITIONS and width:
            widths.add(width)
            if len(widths) > 1:
                shader.refuse(parameter, "positions and sizes must have as many components each")
            arguments.append(f"thread.{name}.{'xyz'[:width]}")
        elif name in INDICES and width == 1:
            arguments.append(f"thread.{name}")
        else:
            shader.refuse(
                parameter, "expected a device, constant or threadgroup pointer, or a uint built-in"
            )
    return pointers, arguments


def setter(constant):
    name, index = constant["name"], attributes(constant).get("function_constant")
    variable = f"emulator_constant_{name}"
    if index is None:
        return f"{variable} = emulator_derive_{name}();"
    kind = unqualified(constant)
    return f'read_constant(dispatch, {index}, "{kind}", &{variable}, sizeof {variable});'


def entry(shader, name, kernel):
    pointers, arguments = parameters(shader, kernel)
    reached = shader.reached_from(kernel["id"])
    bind = [
        *(setter(constant) for key, constant in shader.constants.items() if key in reached),
        *(f"pointers[{i}] = {pointer};" for i, pointer in enumerate(pointers)),
    ]
    declared = sum(int(attributes(node).get("threadgroup_bytes", 0)) for node in walk(kernel))
    most_threads = attributes(kernel).get("max_total_threads_per_threadgroup", 1024)
    call = f"call({', '.join([kernel['mangledName'], *arguments])});"
    return (
        f"{{{json.dumps(name)}, {declared}, {most_threads},\n"
        f" [](const Dispatch& dispatch, void** pointers) {{ {' '.join(bind)} }},\n"
        f" [](const BuiltIns& thread, void* const* pointers) {{ {call} }}}},"
    )


def table(shader):
    declarations, entries = [], {}
    for constant in shader.constants.values():
        kind, name = unqualified(constant), constant["name"]
        if kind not in CONSTANT_TYPES:
            shader.refuse(
                constant, "only bool, int, uint and float function constants are emulated"
            )
        declarations.append(f"{kind} emulator_constant_{name}, emulator_derive_{name}();")
    for kernel in shader.functions.values():
        own = attributes(kernel)
        if "kernel" in own and "mangledName" in kernel:
            name = own.get("host_name", kernel["name"])
            if "host_name" not in own and kernel["mangledName"].startswith("_ZN"):
                shader.refuse(kernel, "Metal adds the namespace to this name; give it a host_name")
            if name in entries:
                shader.refuse(kernel, f"two kernels are named {name}")
            declarations.append(f"void {kernel['mangledName']}();")
            entries[name] = entry(shader, name, kernel)
    return "\n".join(
        [
            '#include "kernel.h"',
            *('extern "C" {', *declarations, "}"),
            *("const emulator::Kernel emulator::kernels[] = {", *entries.values(), "{}};\n"),
        ]
    )
