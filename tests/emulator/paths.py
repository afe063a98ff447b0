"""Makes each thread record the path by which it comes to a barrier or a collective.

A path is the chain of calls from the kernel, with the turn of each loop around those calls. It is
recorded in LLVM's IR before any optimisation, so it follows the source, whatever is then inlined,
merged or duplicated.
"""

import re
from itertools import count

WAITS = {"emulator_barrier", "emulator_exchange"}
FUNCTION = re.compile(r"^(define [^@\n]*@([^(]+)\(.*\n.*:\n)((?:.*\n)*?)(?=\}$)", re.MULTILINE)
CALL = re.compile(r"\bcall [^@\n]*@([^(\n]+)\(")
DECLARATIONS = """
@emulator_path = external global i64
declare void @emulator_extend_path(i64)
"""


def waiting_functions(module):
    callees = {name: set(CALL.findall(body)) for _, name, body in FUNCTION.findall(module)}
    waiting = set(WAITS)
    while more := {name for name in callees.keys() - waiting if callees[name] & waiting}:
        waiting |= more
    return waiting


def targets(line):
    return re.findall(r"\blabel %([\w.]+)", line)


def find_loops(lines):
    """Each loop's label and range of lines. Without goto, only loops branch backward."""
    starts, loops = {}, {}
    for number, line in enumerate(lines):
        if label := re.match(r"([\w.]+):", line):
            starts[label[1]] = number
        loops |= {to: range(starts[to], number + 1) for to in targets(line) if to in starts}
    return loops


def instrument(lines, waiting, ids):
    loops = find_loops(lines)
    yield from (f"%turn.{label} = alloca i64" for label in loops)
    for number, line in enumerate(lines):
        around = [label for label, body in loops.items() if number in body]
        for label in (to for to in targets(line) if to in loops):
            if label in around:
                n = next(ids)
                yield f"%last.{n} = load i64, ptr %turn.{label}"
                yield f"%next.{n} = add i64 %last.{n}, 1"
                yield f"store i64 %next.{n}, ptr %turn.{label}"
            else:
                yield f"store i64 0, ptr %turn.{label}"
        if not waiting.intersection(CALL.findall(line)):
            yield line
            continue
        n = next(ids)
        yield f"%path.{n} = load i64, ptr @emulator_path"
        yield f"call void @emulator_extend_path(i64 {n})"
        for label in around:
            yield f"%turn.{n}.{label} = load i64, ptr %turn.{label}"
            yield f"call void @emulator_extend_path(i64 %turn.{n}.{label})"
        yield line
        yield f"store i64 %path.{n}, ptr @emulator_path"


def record_paths(module):
    """Takes and returns the text of a module whose blocks have names."""
    waiting, ids = waiting_functions(module), count()

    def rewrite(function):
        head, name, body = function.groups()
        if name not in waiting:
            return function[0]
        return head + "".join(f"{line}\n" for line in instrument(body.splitlines(), waiting, ids))

    return FUNCTION.sub(rewrite, module) + DECLARATIONS
