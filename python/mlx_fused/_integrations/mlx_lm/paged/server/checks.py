"""Finds what is wrong with a request, or new about a model, before it can harm other requests."""

import secrets
from functools import cached_property
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm import server


class Loaded:
    """What is known of the model that the server has loaded, without keeping that alive."""

    def __init__(self, provider: Any) -> None:
        self._provider = provider
        models = [one for one in (provider.model, provider.draft_model) if one is not None]
        # Another checkpoint may have been saved under the same name since it was last loaded.
        self.fingerprint = [(repr(getattr(one, "args", None)), _sums(one)) for one in models]

    @cached_property
    def vocabulary(self) -> int:
        """The number of logits, which is often not the tokenizer's number of tokens."""
        return int(self._provider.model(mx.array([[0]])).shape[-1])

    def check_options(self, arguments: Any) -> None:
        """Raises a ValueError for options that mlx-lm accepts, but cannot sample with."""
        if not 0 <= (arguments.seed or 0) < 2**64:
            raise ValueError(f"seed must be from 0 to 2**64 - 1, but got {arguments.seed}.")
        # MLX would write outside the logits.
        for token in arguments.logits.logit_bias or ():
            if not 0 <= token < self.vocabulary:
                raise ValueError(
                    f"logit_bias has the token {token}, but the model has {self.vocabulary} tokens."
                )
        server._make_logits_processors(arguments)
        sampler = server._make_sampler(arguments, self._provider.tokenizer)
        if arguments.sampling.temperature:
            try:
                sampler(mx.zeros((1, self.vocabulary)))
            except Exception:
                # A compiled function that raises leaves its tracers in MLX's random state.
                mx.random.seed(secrets.randbits(64))
                raise


def _sums(model: Any) -> list[Any]:
    weights: Any = tree_flatten(model.parameters())
    sums = [mx.atleast_1d(x).view(mx.uint8).sum() for _, x in weights]  # type: ignore[union-attr]
    mx.eval(sums)
    return [one.item() for one in sums]
