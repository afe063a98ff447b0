"""mlx-lm's own commands, with every model that they load accelerated."""

import argparse
import importlib
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

from . import accelerate
from .paged.model import PAGER, Pager, pagers_in, read_format

COMMANDS = ("generate", "chat", "server")

_NOT_WITH_PAGED = {
    "max_kv_size": "a paged cache keeps all the keys that the model attends to",
    "prompt_cache_file": "the file holds one of mlx-lm's own caches",
    "quantized_kv_start": "pools are quantized from the first token on",
}


def _as_flags(text: str) -> str:
    text = text.removeprefix("[accelerate] ")
    return re.sub(r"\b\w*(kv|cache)_\w+", lambda name: f"--{name[0].replace('_', '-')}", text)


def _parser_that_fills(loader: "_Loader") -> type:
    """mlx-lm's parser with --paged. It moves the options of accelerate into `loader`."""
    options = loader.options

    class Parser(argparse.ArgumentParser):
        def parse_args(self, *arguments: Any, **keywords: Any) -> Any:
            self.add_argument("--paged", action="store_true", help="Use mlx-fused's paged cache.")
            can_quantize = self.get_default("kv_group_size") is not None
            if not can_quantize:
                self.add_argument("--kv-bits", type=int, help="4 or 8. Needs --paged.")
                self.add_argument("--kv-group-size", type=int, default=64, help="32, 64 or 128.")
            flags = super().parse_args(*arguments, **keywords)
            loader.model = flags.model
            if flags.paged:
                # A default that mlx-lm chose is not a request.
                self.set_defaults(quantized_kv_start=0)
                self._take_options(flags := super().parse_args(*arguments, **keywords))
            elif not can_quantize and (flags.kv_bits, flags.kv_group_size) != (None, 64):
                self.error("--kv-bits and --kv-group-size need --paged")
            return flags

        def _take_options(self, flags: argparse.Namespace) -> None:
            for name, why in _NOT_WITH_PAGED.items():
                if getattr(flags, name, None):
                    self.error(f"{_as_flags(name)} cannot be used with --paged: {why}")
            options.update(paged=True, kv_bits=flags.kv_bits, kv_group_size=flags.kv_group_size)
            try:
                read_format(**options)
            except ValueError as error:
                self.error(_as_flags(str(error)))
            flags.kv_bits = None  # Otherwise the server would not batch.

    return Parser


class _Loader:
    """Stands in for mlx-lm's `load`."""

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}
        self.model: str | None = None  # The one that the flags name.
        self._pagers: dict[str, dict[str, Pager]] = {}

    def __call__(self, load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = load(path, *args, **kwargs)
        named = dict(loaded[0].named_modules())
        # The server keeps a model's prompt caches while it is unloaded. They need the same pools.
        for name, pager in self._pagers.get(str(path), {}).items():
            vars(named[name])[PAGER] = pager
        try:
            print(accelerate(loaded[0], **self.options), file=sys.stderr)
        except ValueError as error:
            # The server loads in a thread, and would go on listening without it.
            if path == self.model and threading.current_thread() is not threading.main_thread():
                print(f"mlx-fused: {_as_flags(str(error))}", file=sys.stderr, flush=True)
                os._exit(1)
            raise
        self._pagers[str(path)] = pagers_in(named)
        return loaded


def run(command: str, arguments: Sequence[str]) -> int:
    try:
        module = importlib.import_module(f"mlx_lm.{command}")
    except ImportError as error:
        sys.exit(f"mlx-fused: {command} needs mlx-lm ({error}); run: pip install mlx-lm")
    loader = _Loader()
    with ExitStack() as undo:

        def replace(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for name in vars(module).keys() & {"load", "sharded_load"}:
            replace(module, name, partial(loader, getattr(module, name)))
        parser = {"ArgumentParser": _parser_that_fills(loader)}
        replace(module, "argparse", SimpleNamespace(**vars(argparse) | parser))
        replace(sys, "argv", [f"mlx-fused {command}", *arguments])
        try:
            module.main()
        except ValueError as error:
            if not str(error).startswith("[accelerate] "):
                raise
            sys.exit(f"mlx-fused: {_as_flags(str(error))}")
    return 0
