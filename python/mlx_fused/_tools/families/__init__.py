"""The checks and benchmarks of each op family.

A family's folder has ``cases.py``, with its ``CASES``, and ``contests.py``, with its ``CONTESTS``.
An op that is only for decoding is also in that module's ``MOST_TOKENS``.
"""

import importlib
import pkgutil
from typing import Any


def gathered(module: str, table: str) -> dict[str, Any]:
    """The tables of that name in each family's module, as one. RoPE's comes first."""
    names = sorted((found.name for found in pkgutil.iter_modules(__path__)), key="rope".__ne__)
    modules = (importlib.import_module(f"{__name__}.{name}.{module}") for name in names)
    return {key: value for one in modules for key, value in getattr(one, table, {}).items()}
