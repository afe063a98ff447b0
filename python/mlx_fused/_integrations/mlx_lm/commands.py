"""mlx-lm's own commands, with every model that they load accelerated."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from . import accelerate
from .flags import Choice, as_flags, parser_that_fills
from .paged.api import to_paged
from .paged.budget import Budget, in_bytes, weight_bytes
from .paged.model import PAGER, Pager, pagers_in

COMMANDS = ("generate", "chat", "server")
_OUR_ERRORS = ("[accelerate] ", "[to_paged] ")


class _Loader:
    """Stands in for mlx-lm's functions that load a model or a saved cache."""

    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self._budget = Budget()  # One for all models, so that a draft's pools count too.
        self._pagers: dict[str, dict[str, Pager]] = {}
        self._saved: list[Any] = []  # The caches from a file, which is read before its model.

    def load_cache(self, load: Callable[..., Any], path: Any, **kwargs: Any) -> Any:
        try:
            loaded, flags = load(path, **kwargs), self._choice.flags
        except Exception as error:
            sys.exit(f"mlx-fused: {path} cannot be read as a prompt cache of mlx-lm ({error!r})")
        self._saved = loaded[0]
        is_special = any(hasattr(c, "bits") or getattr(c, "keep", 0) for c in self._saved)
        if is_special and not (flags.paged or flags.kv_memory or flags.compile):
            self._choice.options["paged"] = False
            self._choice.why_not_paged = "the file has a quantized or a bounded one"
        return loaded

    def load(self, load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = load(path, *args, **kwargs)
        self._accelerate(loaded[0], str(path))
        return loaded

    def _accelerate(self, model: Any, path: str) -> None:
        named, options = dict(model.named_modules()), self._choice.options
        # The server keeps a model's prompt caches while it is unloaded. They need the same pools.
        for name, pager in self._pagers.get(path, {}).items():
            vars(named[name])[PAGER] = pager
        # A file of the model's own may keep state in Python, which a replayed step does not see.
        is_own = not type(model).__module__.startswith("mlx_lm.")
        wanted = self._choice.flags.compile
        compiles = options["paged"] and (not is_own if wanted is None else wanted)
        report = accelerate(model, **options, compile=compiles)
        self._pagers[path] = pagers_in(named)
        why = self._choice.why_not_paged or ("no layer can be paged" if options["paged"] else "")
        in_use = "mlx-lm's own cache" + (f", since {why}" if why else "")
        if report.paged:
            for pager in self._pagers[path].values():
                pager.stores.budget = self._budget
            self._budget.set_limit(options["kv_memory"], weight_bytes(model))
            bits = f" at {options['kv_bits']} bits" if options.get("kv_bits") else ""
            in_use = f"the paged cache{bits}, of at most {in_bytes(self._budget.limit)}"
            in_use += "; compiled" if compiles and not report.not_compiled else "; not compiled"
        first, *more = str(report).split("\n")
        print(f"{first}; {in_use}", *more, sep="\n", file=sys.stderr)
        if self._saved and report.paged:
            self._saved[:] = to_paged(model, self._saved)
        self._saved = []


def _ending_on_failure(load_default: Callable[[Any], None]) -> Callable[[Any], None]:
    """The server loads its model in a thread, and would go on listening without it."""

    def load(provider: Any) -> None:
        try:
            load_default(provider)
        except Exception as error:
            is_ours = str(error).startswith(_OUR_ERRORS)
            why = as_flags(str(error)) if is_ours else f"The model cannot be loaded: {error!r}"
            print(f"mlx-fused: {why}", file=sys.stderr, flush=True)
            os._exit(1)

    return load


def run(command: str, arguments: Sequence[str]) -> int:
    try:
        module = importlib.import_module(f"mlx_lm.{command}")
    except ImportError as error:
        sys.exit(f"mlx-fused: {command} needs mlx-lm ({error}); run: pip install mlx-lm")
    choice = Choice(command == "server" and mx.distributed.init().size() > 1)
    loader = _Loader(choice)
    with ExitStack() as undo:

        def replace(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for name in vars(module).keys() & {"load", "sharded_load"}:
            replace(module, name, partial(loader.load, getattr(module, name)))
        if command == "generate":
            replace(
                module, "load_prompt_cache", partial(loader.load_cache, module.load_prompt_cache)
            )
        if command == "server":
            provider = module.ModelProvider
            replace(provider, "load_default", _ending_on_failure(provider.load_default))
        # Ranks have to take the same steps, but each would schedule by its own memory.
        if command == "server" and not choice.is_distributed_server:
            from .paged import server

            server.install(replace)
        parser = {"ArgumentParser": parser_that_fills(choice)}
        replace(module, "argparse", SimpleNamespace(**vars(argparse) | parser))
        replace(sys, "argv", [f"mlx-fused {command}", *arguments])
        try:
            module.main()
        except (ValueError, MemoryError) as error:
            if not str(error).startswith(_OUR_ERRORS):
                raise
            sys.exit(f"mlx-fused: {as_flags(str(error))}")
    return 0
