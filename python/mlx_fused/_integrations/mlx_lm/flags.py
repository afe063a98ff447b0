"""The flags that our commands add to mlx-lm's, and which cache they choose."""

import argparse
import re
from dataclasses import dataclass, field
from typing import Any

from .paged.model import read_format

# Flags of mlx-lm's that set up its own caches, and why the paged cache has no use for two of them.
_OWN_CACHES = {
    "max_kv_size": "a paged cache keeps all the keys that the model attends to",
    "quantized_kv_start": "pools are quantized from the first token on",
    "kv_bits": None,
}

_MORE_HELP = {
    "max_kv_size": "This selects mlx-lm's own cache.",
    "quantized_kv_start": "This selects mlx-lm's own cache.",
    "prompt_cache_bytes": "It limits what is kept for no running request; see also --kv-memory.",
}


@dataclass
class Choice:
    """What the flags ask for."""

    is_distributed_server: bool
    flags: Any = None  # As mlx-lm gets them.
    options: dict[str, Any] = field(default_factory=dict)  # Those of accelerate.
    why_not_paged: str = ""


def as_flags(text: str) -> str:
    text = re.sub(r"^\[\w+\] ", "", text)
    return re.sub(r"\b\w*(kv|cache)_\w+", lambda name: f"--{name[0].replace('_', '-')}", text)


def size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"must be a size such as 8GB, but got {text!r}")
    number, unit, is_binary = found.groups()
    count = int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(unit or " "))
    if not count:
        raise argparse.ArgumentTypeError(f"must be positive, but got {text!r}")
    return count


def parser_that_fills(choice: Choice) -> type:
    class Parser(argparse.ArgumentParser):
        def parse_args(self, *arguments: Any, **keywords: Any) -> Any:
            can_quantize = self._add_flags()
            flags = choice.flags = super().parse_args(*arguments, **keywords)
            # A default that mlx-lm chose is not a request.
            self.set_defaults(quantized_kv_start=None)
            given = vars(super().parse_args(*arguments, **keywords))
            if flags.paged:
                self._take_format(given)
                flags.kv_bits = None  # Otherwise the server would not batch.
            elif not can_quantize and (flags.kv_bits, flags.kv_group_size) != (None, 64):
                self.error("--kv-bits and --kv-group-size need --paged")
            elif own := [as_flags(name) for name in _OWN_CACHES if given.get(name) is not None]:
                choice.why_not_paged = f"{own[0]} selects it"
            elif choice.is_distributed_server:
                choice.why_not_paged = "the server is distributed"
            paged = flags.paged is not False and not choice.why_not_paged
            if flags.kv_memory and choice.is_distributed_server:
                self.error("--kv-memory cannot be used with a distributed server")
            needs = "so it needs --paged here"
            if choice.why_not_paged:
                needs += f"; mlx-lm's own cache is in use, since {choice.why_not_paged}"
            if flags.kv_memory and not paged:
                self.error(f"--kv-memory limits the paged cache, {needs}")
            if flags.compile and not paged:
                self.error(f"--compile replays steps with the paged cache, {needs}")
            choice.options.update(paged=paged, kv_memory=flags.kv_memory)
            return flags

        def _add_flags(self) -> bool:
            """Returns whether mlx-lm's command can quantize its own caches."""
            actions = {action.dest: action for action in self._actions}
            for name in actions.keys() & _MORE_HELP:
                actions[name].help = f"{str(actions[name].help).rstrip('.')}. {_MORE_HELP[name]}"
            group = self.add_argument_group("mlx-fused")
            group.add_argument(
                "--paged",
                action=argparse.BooleanOptionalAction,
                help="Use the paged cache, which is the default unless a flag selects mlx-lm's.",
            )
            group.add_argument(
                "--kv-memory",
                type=size,
                metavar="SIZE",
                help="The most memory that the paged cache may take, such as 8GB. The default is "
                "what the device has left after the weights and a prompt's work.",
            )
            group.add_argument(
                "--compile",
                action=argparse.BooleanOptionalAction,
                help="Replay the decoding step. That is the default with the paged cache, unless "
                "the model brings its own Python file.",
            )
            pools = "With --paged, 4 or 8 quantize the pools, and batching stays on."
            if "kv_bits" not in actions:
                group.add_argument("--kv-bits", type=int, help=pools)
                group.add_argument("--kv-group-size", type=int, default=64, help="32, 64 or 128.")
                return False
            own = actions["kv_bits"]
            own.help = f"{pools} Without --paged, this selects mlx-lm's own cache: {own.help}"
            return True

        def _take_format(self, given: dict[str, Any]) -> None:
            for name, why in _OWN_CACHES.items():
                if why and given.get(name):
                    self.error(f"{as_flags(name)} cannot be used with --paged: {why}")
            choice.options.update(kv_bits=given["kv_bits"], kv_group_size=given["kv_group_size"])
            try:
                read_format(True, **choice.options)
            except ValueError as error:
                self.error(as_flags(str(error)))

    return Parser
