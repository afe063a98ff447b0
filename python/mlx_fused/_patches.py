"""Tells a function of MLX or mlx-lm from a patch, even one that is older than our import."""

from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

# Where a function is looked up, its name, and whether what is found there is the original.
# An owner of None means the object that is being called.
Original = tuple[object, str, Callable[[Any], bool]]


def is_from_mlx(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("mlx", "mlx_lm")


def stock_of(cls: type) -> type:
    """The class that ``accelerate`` made this one from, or else this one."""
    stock: type = type.__getattribute__(cls, "__dict__").get("_stock_class", cls)
    return stock


def caller_of(cls: type) -> type:
    """The class whose ``__call__`` runs. A hook of ``accelerate`` computes what it hides."""
    return next((one for one in stock_of(cls).__mro__ if "__call__" in vars(one)), cls)


def is_method_of(cls: type, name: str, function: object) -> bool:
    """Whether `function` was written in the body of `cls`, under that name."""
    # functools.wraps copies a function's names, but not its globals.
    return (
        type(function) is FunctionType
        and function.__qualname__ == f"{cls.__qualname__}.{name}"
        and function.__globals__.get("__name__") == cls.__module__
    )


def is_function_of(module: ModuleType, name: str, function: object) -> bool:
    """Whether `function` was written at the top of `module`, under that name."""
    return (
        type(function) is FunctionType
        and function.__qualname__ == name
        and function.__globals__ is vars(module)
    )


def is_native(name: str, function: Any) -> bool:
    """Whether `function` is MLX's own compiled function of that name."""
    return type(function).__module__ == "nanobind" and function.__name__ == name


def function_of(module: ModuleType, name: str) -> Original:
    return module, name, partial(is_native, name)
