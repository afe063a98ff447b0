"""Decides which requests are in mlx-lm's batch. The others wait for room or for a prefix."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, pairwise
from typing import Any, NamedTuple

import mlx_lm
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import make_prompt_cache

from ..blocks import BLOCK_SIZE, blocks_for
from ..budget import bytes_for
from ..cache import PagedKVCache
from ..lists import leaves_of
from ..prefixes.cache import Hold, Lookup, PrefixCache
from ..prefixes.tree import common_length
from ..store import Shelf
from .requests import Demand, Ticket

# A request waits for another's prompt if that saves it this many tokens.
_WORTH_WAITING = 2 * BLOCK_SIZE

# A waiting request reports this often, in seconds. That keeps a stream open, and finds hang-ups.
_REPORT_EVERY = 5.0

# After a step has failed, each of its requests has to give this many tokens alone. Two, since the
# batch computes one token ahead.
_PROBATION = 2

# In this mlx-lm, a request without logits processors leaves its empty list in the batch, where it
# takes the place of a later request's processors.
_MIXES_UP_EMPTY_LISTS = mlx_lm.__version__.startswith("0.31.")


class _Progress(NamedTuple):
    """What the server takes for a report on a prompt."""

    uid: int
    progress: tuple[int, int]
    end_of_segment: bool = False
    end_of_prompt: bool = False


class _Resumed(NamedTuple):
    """Stop sequences, for a reply that has already begun. Releases of mlx-lm ask in two ways."""

    stops: Any
    reply: list[int]

    def matcher(self) -> Any:
        matcher = self.stops.matcher()
        for token in self.reply:
            matcher.advance(token)
        return matcher

    def make_state(self) -> Any:
        state = self.stops.make_state()
        for token in self.reply:
            state = self.stops.match(state, token)[0]
        return state

    def match(self, state: Any, token: int) -> Any:
        return self.stops.match(state, token)


@dataclass(eq=False)
class _Job:
    uid: int  # The server's. Each stay in the batch has another.
    ticket: Ticket
    tokens: list[int]  # The prompt, and the reply so far.
    max_tokens: int
    options: dict[str, Any]
    counted: int | None  # The tokens that were cached when it arrived, until it first enters.
    base: int = 0  # The tokens that were cached when it last entered the batch.
    done: int = 0  # Those that are now.
    cuts: set[int] = field(default_factory=set)
    hold: Hold | None = None
    probation: int = 0
    reported: float = field(default_factory=time.monotonic)

    @property
    def reply(self) -> list[int]:
        return self.tokens[len(self.ticket.tokens) :]

    @property
    def left(self) -> int:
        """Of its prompt."""
        return len(self.tokens) - self.done


class Scheduler:
    """Stands in for the server's BatchGenerator, and runs one.

    Requests enter in the order of their arrival. If those that run outgrow the budget, the newest
    leaves, and later goes on from what is left of it in the prefix cache.
    """

    prompt_cache_nbytes = 0  # The prefix cache itself leaves out what running requests hold.

    def __init__(
        self,
        prefixes: PrefixCache,
        key: Any,
        current: Callable[[], Ticket],
        has_arrivals: Callable[[], bool],
        model: Any,
        **options: Any,
    ) -> None:
        self._prefixes, self._key = prefixes, key
        self._current, self._has_arrivals = current, has_arrivals
        self._new_batch = partial(BatchGenerator, model, **options)
        self._batch = self._new_batch()
        self._demand = Demand(make_prompt_cache(model), self._batch.prefill_step_size)
        self._uids = count()
        self._waiting: list[_Job] = []
        self._running: dict[int, _Job] = {}  # By the batch's own uids.
        self._reports: list[_Progress] = []
        self._may_admit = self._has_stepped = False

    def insert_segments(
        self, segments: Any, max_tokens: list[int], caches: Any, all_tokens: Any, **options: Any
    ) -> list[int]:
        """The caches that the server has found are dropped, since a waiting request holds none."""
        if _MIXES_UP_EMPTY_LISTS and not any(options["logits_processors"]):
            options["logits_processors"] = [[lambda _, logits: logits]]
        ticket = self._current()
        uid, tokens = next(self._uids), list(ticket.tokens)
        self._waiting.append(_Job(uid, ticket, tokens, max_tokens[0], options, len(all_tokens[0])))
        self._may_admit = True
        return [uid]

    def extract_cache(self, uids: Iterable[int]) -> dict[int, Any]:
        """The server has nothing to keep, since prompts go to the prefix cache as they are run."""
        return {}

    def remove(self, uids: Iterable[int]) -> None:
        uids = set(uids)
        for inner, job in list(self._running.items()):
            if job.uid in uids:
                self._leave(inner)
        for job in self._waiting:
            job.ticket.is_waiting = job.uid not in uids
        self._waiting = [job for job in self._waiting if job.uid not in uids]
        self._may_admit = True
        self._expect()

    def close(self) -> None:
        for job in self._running.values():
            self._release(job)
        self._running.clear()
        self._expect()
        self._batch.close()

    def next(self) -> tuple[list[Any], list[Any]]:
        if self._has_stepped and self._has_arrivals():
            self._has_stepped = False
            return [], []  # The server then reads its queue, which it would not for half a second.
        self._has_stepped, tokens = True, []
        try:
            self._keep_room()
            if self._may_admit or not self._running:
                self._admit()
            if self._running:
                prompts, generated = self._batch.next()
                for response in generated:
                    # The server would keep a finished request's caches in a variable.
                    uid = self._running[response.uid].uid
                    tokens.append(replace(response, uid=uid, prompt_cache=[], all_tokens=[]))
                    self._on_token(response)
                self._on_prompts(prompts)
        except Exception as error:  # The request that caused it gets it.
            self._recover(error)
        for job in self._waiting:
            if time.monotonic() > job.reported + _REPORT_EVERY or job.ticket.context._should_stop:
                job.reported = time.monotonic()
                self._reports.append(_Progress(job.uid, (0, len(job.tokens))))
        if not self._running:
            self._expect()
        reports, self._reports = self._reports, []
        return reports, tokens

    # Room.

    def _wanted(self, lefts: Iterable[int], chunks: int) -> Counter[Shelf]:
        """A decoding sequence needs at most one block in a step."""
        wanted: Counter[Shelf] = Counter()
        for left, jobs in Counter(lefts).items():
            for store, blocks in self._demand.blocks(left, chunks).items():
                wanted[store] += jobs * blocks
        return wanted

    def _expect(self, *more: int) -> None:
        """So that pools neither grow for each chunk of a prompt, nor shrink before its last."""
        coming = sum(map(blocks_for, chain(more, (job.left for job in self._running.values()))))
        for store in self._demand.stores:
            with store.lock:
                store.expected = coming and store.blocks_in_use() + coming
                if not self._running and not more:
                    store.tidy()

    def _make_room(self, chunks: int, *more: int) -> bool:
        if not (budget := self._demand.budget):
            return True
        lefts = [*(job.left for job in self._running.values()), *more]
        self._expect(*more)
        with budget.lock:
            beside = len(lefts) * self._demand.state_bytes
            return budget.make_room(self._wanted(lefts, chunks), beside)

    def _keep_room(self) -> None:
        """A request that runs alone goes on in any case. Its step refuses if it cannot fit."""
        while self._running and not self._make_room(1):
            inner, job = max(self._running.items(), key=lambda pair: pair[1].uid)
            if len(self._running) == 1:
                self._release(job)
                return
            logging.info(f"The cache is full, so a request pauses after {job.done} tokens.")
            self._requeue(self._leave(inner))
            self._may_admit = False

    def _could_fit(self, caches: Any, left: int) -> bool:
        """If all idle prefixes went. Asking first saves them from going for nothing."""
        if not (budget := self._demand.budget):
            return True
        # Some blocks to spare, so that a request that had to leave does not return at once.
        lefts = [job.left + BLOCK_SIZE for job in self._running.values()] + [left + BLOCK_SIZE]
        wanted = self._wanted(lefts, 2)
        room = budget.limit - len(lefts) * self._demand.state_bytes
        with budget.lock:
            if bytes_for(budget.needs(wanted)) + budget.state_bytes() <= room:
                return True
        running = [own for own, _ in self._batch.extract_cache(list(self._running)).values()]
        batches = {(c._store, c._batch) for c in leaves_of([caches, running]) if _is_paged(c)}
        held = {pair for store, batch in batches for pair in store.blocks_of(batch.sequences[0])}
        return bytes_for(wanted + Counter(store for store, _ in held)) <= room

    # Entering and leaving the batch.

    def _admit(self) -> None:
        self._may_admit = False
        for job in list(self._waiting):
            running = self._running.values()
            is_full = (
                len(running) >= self._batch.completion_batch_size
                or sum(one.left > 0 for one in running) >= self._batch.prefill_batch_size
            )
            if is_full or (running and any(one.probation for one in (job, *running))):
                return
            if job.ticket.context._should_stop:
                continue
            found = self._prefixes.look_up(self._key, job.tokens)
            if self._waits_for_a_prefix(job, found.length):
                continue
            left = len(job.tokens) - found.length
            if running and not self._could_fit(found.caches, left):
                return
            if not self._make_room(2, left) and running:
                return
            self._enter(job, found)

    def _waits_for_a_prefix(self, job: _Job, cached: int) -> bool:
        for inner, other in list(self._running.items()) if self._demand.is_shared else ():
            shared = common_length(job.tokens[:-1], other.tokens[:-1]) if other.left else 0
            if shared > other.done and shared - cached >= _WORTH_WAITING:
                cuts = self._demand.cuts(other.done, len(other.tokens) - 1, [shared])
                if (fork := shared - shared % BLOCK_SIZE) in cuts - other.cuts:
                    other.cuts.add(fork)
                    caches, _ = self._batch.remove([inner], return_prompt_caches=True)[inner]
                    self._insert(self._running.pop(inner), caches)
                return True
        return False

    def _enter(self, job: _Job, found: Lookup) -> None:
        self._waiting.remove(job)
        if job.counted is None:
            self._prefixes.count(self._key, recomputed_tokens=max(job.done - found.length, 0))
        else:
            self._prefixes.count(self._key, reused_tokens=found.length - job.counted)
            job.ticket.context.prompt_cache_count = found.length
        job.done, job.counted, job.ticket.is_waiting = found.length, None, False
        job.cuts = self._demand.cuts(job.done, len(job.tokens) - 1, [found.matched])
        self._publish(job, found.caches, None)
        try:
            self._insert(job, found.caches)
        except Exception as error:  # The batch has not been changed.
            self._fail(job, error)

    def _insert(self, job: _Job, caches: Any) -> None:
        job.base, reply, options = job.done, job.reply, dict(job.options)
        for name in options.keys() & {"stop_sequences", "state_machines"} if reply else ():
            options[name] = [_Resumed(options[name][0], reply)]
        ends = {job.done, *job.cuts, *job.ticket.ends, len(job.tokens)}
        (inner,) = self._batch.insert_segments(
            segments=[[job.tokens[a:b] for a, b in pairwise(sorted(ends)) if a >= job.done]],
            max_tokens=[job.max_tokens - len(reply)],
            caches=[caches],
            all_tokens=[job.tokens[: job.done]],
            **options,
        )
        self._running[inner] = job

    def _leave(self, inner: int) -> _Job:
        caches, _ = self._batch.remove([inner], return_prompt_caches=True)[inner]
        job = self._running.pop(inner)
        self._publish(job, caches, None)
        self._release(job)
        return job

    def _requeue(self, job: _Job) -> None:
        """Those on probation come first, and then the oldest."""
        job.ticket.is_waiting = True
        self._waiting.append(job)
        self._waiting.sort(key=lambda one: (not one.probation, one.uid))

    def _publish(self, job: _Job, caches: Any, kind: str | None) -> None:
        try:
            hold = self._prefixes.hold(self._key, job.tokens[: job.done], caches, kind)
        except Exception:  # No answer depends on it. If a step has failed, the next one says so.
            logging.exception("A prefix could not be kept.")
        else:
            earlier, job.hold = job.hold, hold
            self._prefixes.release(earlier)

    def _release(self, job: _Job) -> None:
        hold, job.hold = job.hold, None
        if hold:
            self._prefixes.release(hold)

    # What a step has given.

    def _on_token(self, response: Any) -> None:
        job = self._running[response.uid]
        job.tokens.append(response.token)
        job.done = len(job.tokens)
        if response.finish_reason:
            del self._running[response.uid]
            self._may_admit = True
            self._publish(job, response.prompt_cache, "assistant")
            self._release(job)
        elif job.probation:
            job.probation -= 1
            self._may_admit = not job.probation
            if not job.probation and any(one.probation for one in self._waiting):
                self._requeue(self._leave(response.uid))

    def _on_prompts(self, responses: list[Any]) -> None:
        extracted = self._batch.extract_cache([r.uid for r in responses if not r.end_of_prompt])
        for response in responses:
            job = self._running[response.uid]
            job.done, self._may_admit = job.base + response.progress[0], True
            self._reports.append(_Progress(job.uid, response.progress))
            if not response.end_of_prompt:
                ends = job.ticket.ends
                kind = ends.get(job.done) or (ends.get(job.done + 1) if job.left == 1 else None)
                self._publish(job, extracted[response.uid][0], kind)

    def _recover(self, error: Exception) -> None:
        """The batch cannot be trusted any more, and it does not tell whose fault that is."""
        jobs, self._running = list(self._running.values()), {}
        self._batch.close()
        self._batch, self._may_admit = self._new_batch(), True
        if not jobs and not self._waiting:
            raise error
        if not jobs or (len(jobs) == 1 and (jobs[0].probation or isinstance(error, MemoryError))):
            self._fail(jobs[0] if jobs else self._waiting.pop(0), error)
            return
        logging.warning(f"A step failed with {error!r}, so its requests are tried one at a time.")
        for job in jobs:
            self._release(job)
            job.probation = _PROBATION
            self._requeue(job)

    def _fail(self, job: _Job, error: Exception) -> None:
        """A report on a request that should stop makes the server forget it."""
        self._release(job)
        job.ticket.put(error)
        job.ticket.context.stop()
        self._reports.append(_Progress(job.uid, (0, len(job.tokens))))


def _is_paged(cache: Any) -> bool:
    return type(cache) is PagedKVCache
