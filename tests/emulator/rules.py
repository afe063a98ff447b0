"""Refuses what C++ for OpenCL accepts, and Metal 3.1 either refuses or means otherwise."""

import re

from .tree import attributes, type_of

SCALARS = "bool|u?char|u?short|u?int|u?l?long|half|b?float|double|quad"
# Apple's headers declare these at global scope, some only to reserve the name.
TYPES = re.compile(
    "u?llong|quad|complex|imaginary|uchar|ushort|uint|ulong|bfloat"
    f"|(vector_|packed_)?({SCALARS})(2|3|4|8|16)"
)
KEYWORDS_AND_MACROS = re.compile(
    "vertex|fragment|ray_data|object_data|threadgroup_imageblock"
    r"|MAX(FLOAT|HALF|BFLOAT)|HUGE_VAL(F|H|BF)|M_\w+_(F|H|BF)"
)
MISSING = {
    "GotoStmt": "Metal has no goto",
    "LambdaExpr": "Metal has no lambda before version 3.2",
    "CXXNewExpr": "Metal has no new before version 4.1",
    "CXXNoexceptExpr": "Metal has no noexcept operator",
}
COMPARISONS = ("<", ">", "<=", ">=", "==", "!=", "&&", "||", "!")


def is_vector(node):
    return "ext_vector_type" in type_of(node)


def object_of_call(shader, node):
    """The object, if this node calls a member function that the shader declares."""
    if node.get("kind") == "MemberExpr" and node["referencedMemberDecl"] in shader.functions:
        return node["inner"][0]
    if node.get("kind") == "CXXOperatorCallExpr":
        callee, first, *_ = node["inner"]
        method = callee.get("inner", [{}])[0].get("referencedDecl", {})
        if method.get("kind") == "CXXMethodDecl" and method["id"] in shader.functions:
            return first
    return None


def leaves_its_address_space(node):
    while node.get("kind") == "ImplicitCastExpr":
        converted = node["castKind"] == "AddressSpaceConversion"
        node = node["inner"][0]
        if converted and re.search("__(global|local)", type_of(node)):
            return True
    return False


def is_scoped(shader, node):
    return any(node in n.get("inner", ()) for n in shader.nodes if "scopedEnumTag" in n)


def declaration_faults(shader, node):
    name = node.get("name", "")
    # The name of a scoped enumerator can neither hide a type nor clash with one.
    if KEYWORDS_AND_MACROS.fullmatch(name) or (
        TYPES.fullmatch(name) and not is_scoped(shader, node)
    ):
        yield f"Metal reserves the name {name}"
    if node.get("bases") and not shader.uses_internals(node):
        yield "Metal has no derived classes"


def type_faults(node):
    if re.search(r"__generic[^()]*\(?[*&]", type_of(node)):
        yield "a pointer or reference has no address space"
    # Overload resolution tries a templated conversion with every arithmetic type.
    if "long long" in type_of(node) and node["kind"] != "CXXConversionDecl":
        yield "Metal has no long long"


def cast_faults(node):
    cast, spelled = node["castKind"], type_of(node)
    if cast == "BitCast" and "*" not in spelled:
        yield "a vector is converted; use a constructor such as float2(x), or as_type"
    if cast == "FloatingCast" and not node.get("isPartOfExplicitCast"):
        if "__bf16" in spelled:
            yield "a conversion to bfloat is implicit"
        if "half" in spelled and "__bf16" in type_of(node["inner"][0]):
            yield "a conversion from bfloat to half is implicit"


def node_faults(shader, node):
    kind = node.get("kind", "")
    if kind in MISSING:
        yield MISSING[kind]
    if kind.endswith("Decl"):
        yield from declaration_faults(shader, node)
    if kind.endswith("Decl") or ("castKind" in node and kind != "ImplicitCastExpr"):
        yield from type_faults(node)
    if "castKind" in node:
        yield from cast_faults(node)
    # True is 1 in Metal's result, and -1 in OpenCL's.
    if node.get("opcode") in COMPARISONS and is_vector(node):
        yield "vectors of bool are not emulated; compare each component"
    if leaves_its_address_space(object_of_call(shader, node) or {}):
        yield "a member function with no address space takes only an object in thread memory"


def function_faults(shader, node):
    reached = shader.reached_from(node["id"])
    # Metal allows it, but to a depth that only the pipeline's descriptor can raise.
    if node["id"] in reached:
        yield "use no recursion, since MLX makes pipelines with the default call stack"
    if any(
        "kernel" in attributes(shader.functions[key]) for key in reached & shader.functions.keys()
    ):
        yield "a kernel cannot be called"
    if "kernel" in attributes(node):
        if not type_of(node).startswith("void "):
            yield "a kernel must return void"
    elif "emulator_threadgroup_memory" in shader.uses[node["id"]].values():
        yield "threadgroup variables must be declared in the kernel"


def check(shader):
    for node in shader.nodes:
        for fault in node_faults(shader, node):
            shader.refuse(node, fault)
    for node in shader.functions.values():
        for fault in function_faults(shader, node):
            shader.refuse(node, fault)
