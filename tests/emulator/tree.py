"""Clang's syntax tree of a respelled shader."""

import re
from pathlib import Path

LANGUAGE = Path(__file__).parent / "language"
FUNCTIONS = ("FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl")


class InvalidMetal(Exception):
    pass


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
    """The values of the annotations that respell.py left on a declaration, by name."""
    found = (a["inner"] for a in node.get("inner", ()) if a.get("kind") == "AnnotateAttr")
    return dict(
        [re.sub(r'^&"|"\[0\]$', "", part.get("value", "")) for part in parts] for parts in found
    )


def references(node):
    """The names of the declarations that a node uses, by id."""
    found = {}
    for part in walk(node):
        if declaration := part.get("referencedDecl"):
            found[declaration["id"]] = declaration.get("name", "")
        elif member := part.get("referencedMemberDecl"):
            found[member] = part["name"]
    return found


class Shader:
    def __init__(self, tree, text):
        self.text = text
        own = [node for node in tree["inner"] if not self.is_library(node)]
        self.nodes = [node for top in own for node in walk(top)]
        self.functions = {n["id"]: n for n in self.nodes if n.get("kind") in FUNCTIONS}
        self.uses = {key: references(node) for key, node in self.functions.items()}
        self.constants = {
            node["id"]: node
            for node in self.nodes
            if node.get("kind") == "VarDecl"
            and attributes(node).keys() & {"function_constant", "derived"}
        }
        by_name = {node.get("name"): key for key, node in self.functions.items()}
        for key, constant in self.constants.items():
            if "derived" in attributes(constant):
                self.uses[key] = self.uses[by_name[f"emulator_derive_{constant['name']}"]]

    def last_line(self, start, node):
        """The nearest line that begins in this way, at or before a node."""
        at = self.text.rfind(f"\n{start}", 0, node["range"]["begin"].get("offset", 0)) + 1
        return self.text[at : self.text.find("\n", at)]

    def is_library(self, node):
        return f'"{LANGUAGE}/' in self.last_line("# ", node)

    def uses_internals(self, node):
        """This pragma lifts some of Metal's restrictions."""
        return self.last_line("#pragma METAL internals", node).endswith("enable")

    def refuse(self, node, why):
        line = self.last_line("", node)
        raise InvalidMetal(f"{why}, in: {line.strip()}")

    def reached_from(self, key):
        reached, pending = set(), [key]
        while pending:
            new = self.uses.get(pending.pop(), {}).keys() - reached
            reached |= new
            pending += new
        return reached
