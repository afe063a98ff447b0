"""mlx-lm's own commands, with every model that they load accelerated."""

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from . import accelerate

COMMANDS = ("generate", "chat", "server")


def _accelerating(load: Callable[..., Any]) -> Callable[..., Any]:
    def load_and_accelerate(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        print(accelerate(loaded[0]), file=sys.stderr)
        return loaded

    return load_and_accelerate


def run(command: str, arguments: Sequence[str]) -> int:
    try:
        module = importlib.import_module(f"mlx_lm.{command}")
    except ImportError as error:
        sys.exit(f"mlx-fused: {command} needs mlx-lm ({error}); run: pip install mlx-lm")
    with ExitStack() as undo:
        for name in vars(module).keys() & {"load", "sharded_load"}:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, _accelerating(getattr(module, name)))
        undo.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [f"mlx-fused {command}", *arguments]
        module.main()
    return 0
