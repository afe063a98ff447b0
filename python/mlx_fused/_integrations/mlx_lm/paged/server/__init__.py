"""What `mlx-fused server` adds to mlx-lm's server. Importing this needs mlx-lm."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mlx_lm import server

from .generator import ResponseGenerator
from .http import Handler, Server


def install(replace: Callable[[object, str, object], None]) -> None:
    """Puts our parts in the place of those that mlx-lm's server looks up in its module."""

    def make_generator(provider: Any, prompt_cache: Any) -> ResponseGenerator:
        generator = ResponseGenerator(provider, prompt_cache)
        # No request can arrive before this returns.
        replace(server, "BatchGenerator", generator.batch_generator)
        replace(server, "stream_generate", generator.stream_generate)
        return generator

    replace(server, "ResponseGenerator", make_generator)
    serve = partial(server._run_http_server, server_class=Server, handler_class=Handler)
    replace(server, "_run_http_server", serve)
