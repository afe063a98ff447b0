"""Refuses what C++ for OpenCL accepts and Metal does not."""

import re

from .tree import attributes, type_of


def check(shader):
    for node in shader.nodes:
        kind, cast, spelled = node.get("kind", ""), node.get("castKind"), type_of(node)
        if kind.endswith("Decl") or (cast and kind != "ImplicitCastExpr"):
            if re.search(r"__generic[^()]*\(?[*&]", spelled):
                shader.refuse(node, "a pointer or reference has no address space")
            if "long long" in spelled:
                shader.refuse(node, "Metal has no long long")
        if kind in ("GotoStmt", "LambdaExpr") or node.get("name") in ("vertex", "fragment"):
            shader.refuse(node, "goto, a lambda, or a name that Metal reserves")
        if kind == "CXXMethodDecl" and node.get("storageClass") != "static":
            shader.refuse(node, "a member function needs an address space; make it static")
        if cast == "BitCast" and "*" not in spelled:
            shader.refuse(node, "a vector is converted; convert each lane, or use as_type")
        if cast == "FloatingCast" and "__bf16" in spelled and not node.get("isPartOfExplicitCast"):
            shader.refuse(node, "a conversion to bfloat is implicit")
    for key, node in shader.functions.items():
        if key in shader.reached_from(key):
            shader.refuse(node, "Metal has no recursion")
        if "kernel" in attributes(node):
            if not type_of(node).startswith("void "):
                shader.refuse(node, "a kernel must return void")
        elif "emulator_threadgroup_memory" in shader.uses[key].values():
            shader.refuse(node, "threadgroup variables must be declared in the kernel")
