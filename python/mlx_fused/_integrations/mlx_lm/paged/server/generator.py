"""mlx-lm's generating thread, with our prefix cache and scheduler, and no way to die."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx_lm import server
from mlx_lm.generate import stream_generate
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache

from ..cache import PagedKVCache
from ..lists import leaves_of, splittable
from ..prefixes import PrefixCache
from .checks import Loaded
from .requests import Demand, RequestError, Ticket
from .scheduler import Scheduler

# A chat template opens the reply's thinking within this many tokens of the prompt's end.
_TAIL = 11

_TOKENS = "prompt_tokens", "reused_tokens", "recomputed_tokens"


def _level(caches: list[Any], drafts: list[Any]) -> None:
    """A draft may lack the last token, and recurrent states are kept only if all end at one."""
    own, least = (
        max((int(one.offset) for one in leaves_of(side) if type(one) is PagedKVCache), default=0)
        for side in (caches, drafts)
    )
    if least and own == least + 1:
        trim_prompt_cache(caches, 1)


def _seeing_the_whole_prompt(
    processor: Callable[..., Any], prompt: list[int]
) -> Callable[..., Any]:
    """mlx-lm shows a penalty only the tokens that it has run, so a cache would change the reply."""
    missing: list[mx.array] = []

    def process(tokens: mx.array, logits: mx.array) -> Any:
        if not missing:
            missing.append(mx.array(prompt[: len(prompt) - len(tokens)], tokens.dtype))
        return processor(mx.concatenate([*missing, tokens]), logits)

    return process


class ResponseGenerator(server.ResponseGenerator):  # type: ignore[misc]
    def __init__(self, model_provider: Any, prompt_cache: Any) -> None:
        limit = model_provider.cli_args.prompt_cache_bytes
        self._prefixes = PrefixCache(prompt_cache.max_size, 1 << 63 if limit is None else limit)
        self._tickets: weakref.WeakValueDictionary[int, Ticket] = weakref.WeakValueDictionary()
        self._ticket: Ticket  # Of the request that was last tokenized.
        self._scheduler: weakref.ref[Scheduler] | None = None
        self._demand = Demand([], 1)  # Of the model that was last used.
        self._model: Callable[[], Any] = lambda: None
        self._loaded = Loaded(model_provider)
        self._fingerprints: dict[Any, object] = {}
        super().__init__(model_provider, self._prefixes)  # It starts the thread.

    def stats(self) -> dict[str, int]:
        """Any thread may ask."""
        demand = self._demand
        sizes = {"pool_bytes": 0, "used_bytes": 0, "limit_bytes": 0}
        sizes = demand.budget.stats() if demand.budget else sizes
        waiting = sum(one.is_waiting for one in list(self._tickets.values()))
        tokens = {name: self._prefixes.total[name] for name in _TOKENS}
        return sizes | tokens | {"waiting": waiting + self.requests.qsize()}

    def batch_generator(self, model: Any, **options: Any) -> Scheduler:
        self._note_model()
        key, queue = self.model_provider.model_key, self.requests
        scheduler = Scheduler(
            self._prefixes, key, lambda: self._ticket, lambda: not queue.empty(), model, **options
        )
        self._scheduler = weakref.ref(scheduler)
        return scheduler

    def stream_generate(
        self, *, model: Any, prompt: list[int], prompt_cache: Any, **options: Any
    ) -> Iterator[Any]:
        """For the requests that mlx-lm serves alone: those with a seed, a draft or an image."""
        self._ticket.is_waiting = False
        own, is_drafted = len(make_prompt_cache(model)), options["draft_model"] is not None
        options["logits_processors"] = [
            _seeing_the_whole_prompt(one, self._ticket.tokens)
            for one in options["logits_processors"]
        ]
        if self._demand.keeps_states and not (self._ticket.has_images or is_drafted):
            prompt = self._run_prompt(model, prompt, prompt_cache, options)
        caches = splittable(prompt_cache, own, model) if is_drafted else prompt_cache
        steps = stream_generate(model=model, prompt=prompt, prompt_cache=caches, **options)
        with ExitStack() as at_end:
            if is_drafted and self._demand.keeps_states:
                at_end.callback(_level, caches[:own], caches[own:])
            at_end.callback(steps.close)  # That takes rejected drafts back.
            for step in steps:
                if is_drafted and not can_trim_prompt_cache(caches[:own]):
                    raise RequestError(
                        400,
                        "The sequence has passed the model's window, and mlx-lm's own cache cannot "
                        "take drafts back from there. Use the paged cache, or no draft model.",
                    )
                yield step

    def _run_prompt(
        self, model: Any, rest: list[int], caches: Any, options: dict[str, Any]
    ) -> list[int]:
        """Keeps recurrent states on the way, as a batch does. Returns the tokens that are left."""
        tokens, ends, key = self._ticket.tokens, self._ticket.ends, self.model_provider.model_key
        done, last = len(tokens) - len(rest), len(tokens) - 1
        cuts = self._demand.cuts(done, last, [self._prefixes.look_up(key, tokens).matched])
        size, hold = options["prefill_step_size"], None
        try:
            for cut in sorted({*cuts, *ends, *range(done, last, size), last}):
                if done < cut <= last:
                    model(mx.array([tokens[done:cut]]), cache=caches)
                    mx.eval([cache.state for cache in caches])
                    mx.clear_cache()
                    kind = ends.get(cut + (cut == last))
                    earlier, hold = hold, self._prefixes.hold(key, tokens[:cut], caches, kind)
                    self._prefixes.release(earlier)
                    options["prompt_progress_callback"](done := cut, len(tokens))
        finally:
            self._prefixes.release(hold)
        return tokens[done:]

    def _generate(self) -> None:
        self.model_provider.load_default()
        self._note_model()
        while True:
            try:
                return super()._generate()  # type: ignore[no-any-return]
            except Exception as error:  # The requests that the loop had are lost, and get it.
                logging.exception("The server's loop failed, and starts again.")
                if self._scheduler and (scheduler := self._scheduler()):
                    scheduler.close()
                for ticket in list(self._tickets.values()):
                    ticket.put(RequestError(500, f"{type(error).__name__}: {error}"))

    def _note_model(self) -> None:
        provider, caches = self.model_provider, list[Any]()
        if provider.model is not self._model():
            self._model, self._loaded = weakref.ref(provider.model), Loaded(provider)
            key, fingerprint = provider.model_key, self._loaded.fingerprint
            if self._fingerprints.get(key, fingerprint) != fingerprint:
                self._prefixes.trim_to(n_sequences=0)
            self._fingerprints[key] = fingerprint
        for model in (provider.model, provider.draft_model):
            caches += make_prompt_cache(model) if model is not None else []
        self._demand = Demand(caches, self.cli_args.prefill_step_size)
        self._prefixes.attach(provider.model_key, caches)

    def _next_request(self, timeout: float | None = None) -> Any:
        if not (item := super()._next_request(timeout)):
            return None
        queue, request, arguments = item
        try:  # The loop is about to look for images, and would not survive bad messages.
            any(getattr(server, "_image_parts", list)(request.messages))
        except Exception as error:
            queue.put(RequestError(400, f"The messages are malformed: {error!r}"))
            return None
        # The loop batches only requests that give the model the same name.
        asked, cli = arguments.model, self.cli_args
        if (asked.model, asked.adapter, cli.adapter_path) == (cli.model, None, None):
            asked.model = "default_model"
        ticket = self._tickets[id(request)] = Ticket(queue)
        return ticket, request, arguments

    def _tokenize(self, tokenizer: Any, request: Any, arguments: Any) -> Any:
        """Also tries what mlx-lm does next with a request, where an error would end its loop."""
        self._note_model()
        try:
            result = super()._tokenize(tokenizer, request, arguments)
            self._make_state_machine(self.model_provider.model_key, tokenizer, arguments.stop_words)
            self._loaded.check_options(arguments)
        except Exception as error:
            raise RequestError(400, f"The request is malformed: {error!r}") from None
        tokens, segments, kinds = result[:3]
        if not tokens:
            raise RequestError(400, "The prompt has no tokens.")
        if not isinstance(tokens[0], int):
            raise RequestError(400, "The prompt must be one string, but got a list.")
        self._demand.check(len(tokens))
        self._ticket = ticket = self._tickets[id(request)]
        ticket.tokens, ticket.has_images = list(tokens), any(result[4:])
        ticket.ends = dict(zip(accumulate(map(len, segments)), kinds, strict=True))
        # The next turn has no thinking here. mlx-lm marks that only after a user's message, and an
        # agent's prompt ends with a tool's.
        tail = max(len(tokens) - _TAIL, 0)
        if tokenizer.has_thinking and (end := tokenizer.rfind_think_start(tokens, start=tail)) > 0:
            ticket.ends.setdefault(end, "user")
        return result

    def _log_cache_stats(self) -> None:
        sizes = {name: f"{count / 1e9:.2f} GB" for name, count in self.stats().items()}
        line = (
            f"Prompt Cache: {len(self._prefixes)} sequences, {self._prefixes.nbytes / 1e9:.2f} GB"
        )
        if self._demand.budget:
            line += "; in all {used_bytes} in use, {pool_bytes} allocated, of {limit_bytes}"
        logging.info(line.format(**sizes))
