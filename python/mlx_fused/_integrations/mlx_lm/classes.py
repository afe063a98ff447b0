"""Subclasses that change how their instances are called, and are otherwise their stock class.

``type(module)`` hands a hooked class to the user. Whatever is then done with it is done with the
stock class, so a hooked class never holds anything of the user's, and can be dropped or shared.
"""

from abc import ABCMeta
from functools import cache
from typing import Any

from ..._patches import stock_of


class _Transparent(type):
    def __new__(cls, name: str, bases: tuple[type, ...], members: Any, **options: Any) -> Any:
        return type(name, tuple(map(stock_of, bases)), members, **options)

    def __call__(cls, /, *arguments: Any, **options: Any) -> Any:
        return stock_of(cls)(*arguments, **options)

    def __getattribute__(cls, name: str) -> Any:
        # A patch saves what it replaces from one of these. Given the hook, it would call itself.
        owner = stock_of(cls) if name in ("__call__", "make_cache", "__dict__") else cls
        return type.__getattribute__(owner, name)

    def __setattr__(cls, name: str, value: object) -> None:
        type.__setattr__(stock_of(cls), name, value)

    def __delattr__(cls, name: str) -> None:
        type.__delattr__(stock_of(cls), name)

    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(stock_of(cls), instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(stock_of(cls), subclass)


@cache
def _metaclass(usual: type) -> Any:
    # With ABCMeta, a user's subclass can have an abstract base beside the hooked one.
    return type("Hooked", (_Transparent, ABCMeta if usual is type else usual), {})


def transparent_subclass(stock: type, members: dict[str, Any]) -> type:
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    hooked: type = type.__new__(_metaclass(type(stock)), stock.__name__, (stock,), names | members)
    # Last, so that __init_subclass__ leaves the stock class alone.
    type.__setattr__(hooked, "_stock_class", stock)
    return hooked
