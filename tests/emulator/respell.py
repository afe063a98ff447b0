"""Rewrites, line for line, what C++ for OpenCL lacks in preprocessed Metal."""

import re

# The built-ins that may have up to three components, and those that have one.
POSITIONS = (
    *("thread_position_in_grid", "thread_position_in_threadgroup", "threadgroup_position_in_grid"),
    *("threads_per_grid", "threads_per_threadgroup", "threadgroups_per_grid"),
)
INDICES = (
    *("thread_index_in_threadgroup", "thread_index_in_simdgroup"),
    *("simdgroup_index_in_threadgroup", "simdgroups_per_threadgroup", "threads_per_simdgroup"),
)
ATTRIBUTES = (
    *("kernel", "host_name", "max_total_threads_per_threadgroup"),
    *("buffer", "__local", "function_constant", *POSITIONS, *INDICES),
)
VECTOR = r"(?:metal::)?(?:(?:u?char|u?short|u?int|u?long|half|b?float)[234]|vec<[\w:, ]+>)"


def annotation(name, value=0):
    """An attribute that clang evaluates, and leaves in the syntax tree."""
    return f'__attribute__((annotate("", "{name}", {value})))'


def function_constants(text):
    """They, and the constants derived from them, become variables that the runtime sets."""
    names = set()

    def declare(match):
        kind, name, index, value = match.group("kind", "name", "index", "value")
        if value and names.isdisjoint(re.findall(r"\w+", value)):
            return match[0]
        names.add(name)
        variable = f'extern constant {kind} {name} __asm("emulator_constant_{name}")'
        if index:
            lines = "\n" * match[0].count("\n")
            return f"{variable} {annotation('function_constant', index)};{lines}"
        derive = f'extern "C" {kind} emulator_derive_{name}() {{ return {value}; }}'
        return f"{variable} {annotation('derived')}; {derive}"

    return re.sub(
        r"(?:static |const )*\bconstant +(?:const +)?(?P<kind>(?:unsigned )?\w+) (?P<name>\w+)\s*"
        r"(?:\[\[\s*function_constant\((?P<index>[^][]*)\)\s*\]\]|=(?P<value>[^;{]*));",
        declare,
        text,
    )


def attribute_lists(text):
    def rewrite(match):
        found = re.findall(
            r"(\w+)\s*(?:\((.*?)\))?\s*(?:,(?=\s*\w+\s*(?:[(,]|$))|$)", match[1], re.S
        )
        if not found or any(name not in ATTRIBUTES for name, _ in found):
            return match[0]
        return " ".join(
            annotation("optional", f"&{value}")
            if name == "function_constant"
            else annotation(name.replace("__local", "threadgroup"), value or 0)
            for name, value in found
        )

    return re.sub(r"\[\[([^][]*)\]\]", rewrite, text)


def threadgroup_variables(text):
    """Each becomes a reference to memory that the runtime owns."""

    def rewrite(match):
        element, name, extents = match.groups()
        kind = f"{name}_type_"
        return (
            f"typedef __local {element} {kind}{extents}; "
            f"{kind}& {name} {annotation('threadgroup_bytes', f'sizeof({kind})')} = "
            f"*({kind}*)emulator_threadgroup_memory({match.start()}, sizeof({kind}));"
        )

    return re.sub(r"\b__local +([\w:<>, ]+) (\w+)((?:\[[^;=]*\])?);", rewrite, text)


def vector_constructors(text):
    return re.sub(rf"(?<!operator )\b({VECTOR})\(", r"emulator_constructor<\1>::make(", text)


def thread_constructors(text):
    """In OpenCL a temporary has no address space, so its constructor must not name one."""
    classes = set(re.findall(r"\b(?:struct|class) (\w+)", text))
    return re.sub(
        r"(?<!operator )\b((\w+)\((?:[^()]|\([^()]*\))*\)\s*)__private\b",
        lambda match: match[1] if match[2] in classes else match[0],
        text,
    )


def math_pragmas(text):
    """Arithmetic here is always exact, and never contracted."""
    return re.sub(r"#pragma METAL fp (math_mode|contract)\(\w+\)", "", text)


def respell(text):
    text = math_pragmas(vector_constructors(thread_constructors(text)))
    return threadgroup_variables(attribute_lists(function_constants(text)))
