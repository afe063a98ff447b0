"""Reads what a function's code can do at all.

Running a function shows what it does with the inputs that were tried. To stand in for it, we also
have to know that it has no threshold, switch or side effect that those inputs missed.
"""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType

# The bits of a word. Whoever runs the function has to pass every threshold up to this one.
LARGEST_CONSTANT = 32


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(256)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(one for part in _nested(code) for one in dis.get_instructions(part))


def instructions_of(function: FunctionType) -> tuple[dis.Instruction, ...]:
    return _instructions(function.__code__)


def names_in(function: FunctionType) -> set[str]:
    """Every attribute, global and module that it names."""
    return {name for code in _nested(function.__code__) for name in code.co_names}


def globals_of(function: FunctionType) -> dict[str, object]:
    """The globals that it reads, without the built-in ones."""
    read = {one.argval for one in instructions_of(function) if one.opname == "LOAD_GLOBAL"}
    return {name: function.__globals__[name] for name in read & function.__globals__.keys()}


def has_threshold(function: FunctionType) -> bool:
    """Whether it has a number above LARGEST_CONSTANT, or a value that its code does not show."""
    loads = ("LOAD_CONST", "LOAD_SMALL_INT")
    constants = [one.argval for one in instructions_of(function) if one.opname in loads]
    constants += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return bool(function.__closure__) or any(map(_is_large, constants))


def _is_large(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(map(_is_large, value))
    return isinstance(value, int | float) and abs(value) > LARGEST_CONSTANT
