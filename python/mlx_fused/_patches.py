"""Tells a function of MLX or mlx-lm from a patch, even one that is older than our import."""

import sys
from functools import partial
from types import FunctionType
from typing import Any

from ._extension import ext


def original(module: str, name: str) -> Any:
    """The function of that name, if its module is imported and it is not patched. Else None."""
    found = getattr(sys.modules.get(module), name, None)
    if type(found) is partial and found.func is ext.call_stand_in:
        found = found.args[-1]
    home = getattr(found, "__globals__", {}).get("__name__")
    is_own = home == module or type(found).__module__ == "nanobind"
    return found if is_own and getattr(found, "__name__", None) == name else None


def is_from_mlx(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("mlx", "mlx_lm")


def stock_of(cls: type) -> type:
    """The class that ``accelerate`` made this one from, or else this one."""
    stock: type = type.__getattribute__(cls, "__dict__").get("_stock_class", cls)
    return stock


def is_method_of(cls: type, name: str, function: object) -> bool:
    """Whether `function` was written in the body of `cls`, under that name."""
    # functools.wraps copies a function's names, but not its globals.
    return (
        type(function) is FunctionType
        and function.__qualname__ == f"{cls.__qualname__}.{name}"
        and function.__globals__.get("__name__") == cls.__module__
    )


def has_patched_call(module: object) -> bool:
    """Whether it is called through a class of MLX's or mlx-lm's that has been patched."""
    cls = stock_of(type(module))
    owner = next((one for one in cls.__mro__ if "__call__" in vars(one)), cls)
    return is_from_mlx(owner) and not is_method_of(owner, "__call__", vars(owner).get("__call__"))
