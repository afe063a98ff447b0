"""Shows that a cache class of another package updates itself as one of mlx-lm's does.

mlx-vlm and mlx-audio have copies of mlx-lm's classes, and classes of the same names that differ.
So a name counts for nothing. The update has to be written in the words of mlx-lm's, and to give the
same results and leave the same attributes, as it grows, wraps and is trimmed.
"""

import copy
import inspect
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ..._code import LARGEST_CONSTANT, globals_of, has_threshold, names_in
from ..._patches import is_from_mlx

# Where a function is found (None for a method), and under which name.
Functions = dict[tuple[object, str], FunctionType]

# The tokens of each update. A negative number is a trim.
_SCRIPT = (2, 1, 1, 1, -2, 1, 3, *[1] * 14, LARGEST_CONSTANT + 1, 1, 1)
_STEP, _WINDOW, _PADDING = 4, 10, [0, 1]


def candidates(classes: Iterable[type]) -> list[type]:
    """These classes, and those that their packages have loaded, without MLX's and mlx-lm's."""
    found = [cls for cls in dict.fromkeys(classes) if not is_from_mlx(cls)]
    packages = {cls.__module__.partition(".")[0] for cls in found}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages:
            members = list(getattr(module, "__dict__", {}).values())
            found += [one for one in members if issubclass(type(one), type)]
    return [cls for cls in dict.fromkeys(found) if not is_from_mlx(cls)]


def is_list_of_caches(cls: type) -> bool:
    """Whether it only holds its arguments as `caches` and hands them out, as a CacheList does."""
    methods = [inspect.getattr_static(cls, name, None) for name in ("__init__", "__getitem__")]
    return all(type(one) is FunctionType and names_in(one) == {"caches"} for one in methods)


def functions_of(cls: type) -> Functions:
    """update_and_fetch, and the methods and the functions of its module that it may call."""
    found: Functions = {}

    def follow(owner: object, name: str, function: object) -> None:
        if type(function) is FunctionType and (owner, name) not in found:
            found[owner, name] = function
            for name in names_in(function):
                follow(None, name, inspect.getattr_static(cls, name, None))
            for name, value in globals_of(function).items():
                if getattr(value, "__globals__", None) is function.__globals__:
                    follow(sys.modules.get(function.__module__), name, value)

    follow(None, "update_and_fetch", inspect.getattr_static(cls, "update_and_fetch", None))
    return found


def _has_only_words_of(cls: type, model: type) -> bool:
    if not (functions := functions_of(cls)):
        return False
    models = functions_of(model).values()
    helpers = {name for _, name in functions}
    words = {name for function in models for name in names_in(function)}
    known = [value for function in models for value in globals_of(function).values()]
    known += functions.values()
    for function in functions.values():
        reads = globals_of(function).values()
        if has_threshold(function) or not names_in(function) <= words | helpers:
            return False
        if not all(any(value is one for one in known) for value in reads):
            return False
    # Reading or writing an attribute must not run code either.
    hidden = {name for function in functions.values() for name in names_in(function)} - helpers
    hidden |= {"__getattr__", "__getattribute__", "__setattr__", *vars(examples_of(model)[0])}
    members = (vars(one).get(name) for one in cls.__mro__[:-1] for name in hidden)
    return not any(hasattr(type(member), "__get__") for member in members)


def examples_of(model: type) -> list[Any]:
    """Empty caches of one of mlx-lm's classes, with each of the settings that its update reads."""
    arguments: dict[str, list[tuple[Any, ...]]] = {
        "ChunkedKVCache": [(_WINDOW,)],
        "QuantizedKVCache": [(32, 4), (64, 8)],
        "BatchKVCache": [(_PADDING,)],
        "RotatingKVCache": [(_WINDOW, 0), (_WINDOW, 2)],
        "BatchRotatingKVCache": [(_WINDOW, _PADDING)],
    }
    examples = [model(*one) for one in arguments.get(model.__name__, [()])]
    for example in examples:
        example.step = _STEP
        if hasattr(example, "start_position"):
            example.offset = example.start_position = 5
    return examples


def _twin(cls: type, example: Any) -> Any:
    twin: Any = object.__new__(cls)
    vars(twin).update(copy.deepcopy(vars(example)))
    return twin


def _update(cache: Any, length: int, number: int) -> Any:
    def rows(size: int) -> mx.array:
        index = mx.arange(2.0 * 2 * length * size).reshape(2, 2, length, size)
        return mx.sin(index + size * number)

    return cache.update_and_fetch(rows(64), rows(128))


def _are_equal(ours: Any, theirs: Any) -> bool:
    flat = [dict(tree_flatten(tree)) for tree in (ours, theirs)]
    return flat[0].keys() == flat[1].keys() and all(
        type(a) is type(b) and (mx.array_equal(a, b) if isinstance(a, mx.array) else a == b)
        for a, b in ((flat[0][name], flat[1][name]) for name in flat[0])
    )


def _follows_script(cls: type, example: Any) -> bool:
    twin = _twin(cls, example)
    for number, length in enumerate(_SCRIPT):
        if length < 0:
            for cache in (example, twin):
                type(example).trim(cache, -length)
            continue
        expected = _update(example, length, number)
        if not _are_equal([expected, vars(example)], [_update(twin, length, number), vars(twin)]):
            return False
    return True


def behaves_as(cls: type, model: type) -> bool:
    if not _has_only_words_of(cls, model):
        return False
    with mx.stream(mx.cpu):
        try:
            return all(_follows_script(cls, example) for example in examples_of(model))
        except (AttributeError, IndexError, TypeError, ValueError):
            return False  # It takes other arguments, or keeps other attributes.


def adds_in_place(cls: type, model: type) -> bool:
    """Whether a batch's update changes the array of offsets that a model may still hold."""
    with mx.stream(mx.cpu):
        twin = _twin(cls, examples_of(model)[0])
        offset = twin.offset
        _update(twin, 1, 0)
    return twin.offset is offset
