"""What is kept, for how long, and what goes first."""

import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..budget import Budget
from ..cache import PagedKVCache
from ..lists import leaves_of
from .dense import WholeCaches
from .layers import Layout, Parts, can_be_shared, state_spacing
from .tree import Found, Node, State, Tree

_KINDS = ("assistant", "user", "system")


class _Model(NamedTuple):
    """What is kept under one of the caller's keys."""

    key: Any
    tree: Tree
    layout: Layout

    def counts_against(self, budget: Budget) -> bool:
        return any(store.budget is budget for store in self.layout.stores)

    def bytes_of(self, nodes: Iterable[Node], seen: set[Any]) -> int:
        """Of the blocks and states that are not in `seen`. It adds them to that."""
        total = 0
        for node in nodes:
            stores = self.layout.stores
            held: list[Any] = [*zip((store.pools for store in stores), node.lanes, strict=True)]
            held += [(stores[i].all_pools[1], one.row.blocks) for i, one in node.recent.items()]
            for pools, blocks in held:
                new = set(filter(None, blocks)) - seen
                total += len(new) * pools.cost.total
                seen |= new
            if node.state and node not in seen:
                total += node.state.nbytes
                seen.add(node)
        return total


class Hold(NamedTuple):
    """Keeps the prefix of a running request findable, whatever the limits are."""

    model: _Model
    node: Node


class Lookup(NamedTuple):
    caches: Any
    length: int
    matched: int  # The tokens that an earlier sequence had too.


def _is_inside_an_image(tokens: Sequence[Any], length: int) -> bool:
    """mlx-lm's server gives an image's tokens a negative number, and can only embed it whole."""
    return length > 0 and tokens[length] == tokens[length - 1] and tokens[length] < 0


class PrefixCache:
    """A prompt cache for paged models. It stands wherever mlx-lm's ``LRUPromptCache`` does.

    It finds the longest prefix that any earlier sequence has, for full, windowed and recurrent
    layers, and holds a shared block once. It gives memory back whenever a step needs it to stay
    within ``kv_memory``. The caches of a model that is not paged are kept as mlx-lm keeps them.

    Args:
        max_size: The most sequences to keep. One that a longer one continues does not count.
        max_bytes: The most bytes to keep.
    """

    def __init__(self, max_size: int = 10, max_bytes: int = 1 << 63) -> None:
        self.max_size, self.max_bytes = max_size, max_bytes
        # A budget takes this lock while it has its own, so no budget is used with this one held.
        self._lock = threading.RLock()
        self._models: dict[Any, _Model] = {}
        self._whole = WholeCaches()
        self._whole_is_newer = False
        # Leaves that no request holds, the oldest first: system prompts, and all others.
        self._system: OrderedDict[Node, _Model] = OrderedDict()
        self._others: OrderedDict[Node, _Model] = OrderedDict()
        self._to_thin: OrderedDict[Node, _Model] = OrderedDict()
        self._holds: list[Hold] = []
        self.total: Counter[str] = Counter()
        self._tallies: dict[Any, Counter[str]] = {}  # Those of the models, by their keys.
        self._unclaimed: defaultdict[Any, Counter[str]] = defaultdict(Counter)
        Budget.newcomers.add(self)

    # mlx-lm's interface.

    def __len__(self) -> int:
        return len(self._system) + len(self._others) + len(self._whole.entries)

    @property
    def nbytes(self) -> int:
        """With each block counted once."""
        return sum(stats["n_bytes"] for stats in self.stats_by_type().values())

    def stats_by_type(self) -> dict[str, dict[str, int]]:
        with self._lock:
            stats: dict[str, dict[str, int]] = self._whole.entries.stats_by_type()
            for leaf in (*self._system, *self._others):
                stats[leaf.kind or "user"]["n_sequences"] += 1
            for model in self._models.values():
                nodes, seen = list(model.tree.nodes()), set[Any]()
                for kind in reversed(_KINDS):
                    own = (node for node in nodes if (node.kind or "user") == kind)
                    stats[kind]["n_bytes"] += model.bytes_of(own, seen)
            return stats

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        """New caches that hold a prefix of the tokens, or None, and the tokens that are left.

        The last token is always left, since running it gives the first logits.
        """
        caches, length, _ = self.look_up(model, tokens)
        self.count(model, prompt_tokens=len(tokens), reused_tokens=length)
        return caches, tokens[length:]

    def insert_cache(
        self, model: Any, tokens: list[int], prompt_cache: Any, *, cache_type: str = "assistant"
    ) -> None:
        """Keeps the caches of one sequence, for as many of the tokens as they all hold.

        Args:
            model: A key. Only lookups with an equal one find these caches.
            tokens: Those that the caches were given.
            prompt_cache: The caches. The caller may go on using them.
            cache_type: "system", "user" or "assistant". System prompts are kept the longest.
        """
        if cache_type not in _KINDS:
            raise ValueError(
                f"[PrefixCache] cache_type must be one of {_KINDS}, but got {cache_type!r}."
            )
        hold = self.hold(model, tokens, prompt_cache, cache_type)
        with self._lock:
            if hold and (node := hold.node).children:
                while node.children:  # A sequence that goes on from here stands for this one.
                    node = next(iter(node.children.values()))
                self._touch(node)
            self.release(hold)

    def trim_to(self, *, n_sequences: int | None = None, n_bytes: int | None = None) -> None:
        """What running requests hold does not count."""
        with self._lock:
            while n_sequences is not None and len(self) > max(n_sequences, 0):
                self._drop_a_sequence()
            while n_bytes is not None and (excess := self._idle_bytes() - max(n_bytes, 0)) > 0:
                # Counting takes time, so it is repeated only once enough may have been dropped.
                while excess > 0 and len(self):
                    excess -= self._thin_one() or self._drop_a_sequence()
                if not len(self):
                    break

    # What a scheduler uses.

    def look_up(self, key: Any, tokens: Sequence[Any]) -> Lookup:
        with self._lock:
            if model := self._models.get(key):
                found = self._find(model, tokens)
                if found.length:
                    return Lookup(model.layout.caches(found), found.length, found.matched)
            caches, length = self._whole.fetch(key, list(tokens[:-1]))
            return Lookup(caches, length, found.matched if model else length)

    def count(self, key: Any, **tokens: int) -> None:
        """A key's model is not known until it has been given a cache."""
        with self._lock:
            self.total.update(tokens)
            (self._tallies if key in self._tallies else self._unclaimed)[key].update(tokens)

    def attach(self, key: Any, caches: Any) -> None:
        """From now on it answers to the budgets of these caches, and counts for their model."""
        Budget.newcomers.discard(self)
        paged = [one._store for one in leaves_of(caches) if type(one) is PagedKVCache]
        for budget in {store.budget for store in paged}:
            with budget.lock:
                budget.keepers.add(self)
        if paged:
            with self._lock:
                self._tallies[key] = paged[0].stores.tally
                self._tallies[key].update(self._unclaimed.pop(key, ()))

    def hold(self, key: Any, tokens: Sequence[Any], caches: Any, kind: str | None) -> Hold | None:
        """Inserts a sequence that may still be running. `kind` is None within a message."""
        if not caches or not tokens:
            return None
        self.attach(key, caches)
        if not can_be_shared(caches):
            if kind:
                with self._lock:
                    self._whole.insert(key, list(tokens), caches, kind)
                    self._whole_is_newer = True
            return None
        parts = Parts(caches)
        length = min(len(tokens), *parts.lengths)
        if not length:
            return None
        with self._lock:
            model = self._model_for(key, parts.layout)
            node = model.tree.insert(tuple(tokens[:length]), parts.lanes(length))
            node.recent = node.recent or parts.recent(length)
            node.kind = node.kind if node.kind == "system" else kind or node.kind
            hold = self._take(model, node)
        try:
            if not node.state and set(parts.lengths) == {length} and (state := parts.state()):
                self._keep_state(hold, state)
        except BaseException:
            self.release(hold)
            raise
        with self._lock:
            for gone in model.tree.compact(node):
                self._to_thin.pop(gone, None)
        return hold

    def release(self, hold: Hold | None) -> None:
        with self._lock:
            if hold:
                model, node = hold
                self._holds.remove(hold)
                node.holds -= 1
                if not (node.holds or node.children) and self._models.get(model.key) is model:
                    leaves = self._system if node.kind == "system" else self._others
                    leaves[node] = model
            limit = None if self.max_bytes >= 1 << 63 else self.max_bytes
            self.trim_to(n_sequences=self.max_size, n_bytes=limit)

    # What a budget uses.

    def state_bytes(self, budget: Budget) -> int:
        models = list(self._models.values())
        return sum(one.tree.state_bytes for one in models if one.layout.stores[0].budget is budget)

    def give_way(self, budget: Budget) -> bool:
        with self._lock:
            for node, model in self._to_thin.items():
                if model.counts_against(budget):
                    self._thin(node)
                    return True
            for leaves in self._by_rank():
                for leaf, model in leaves.items():
                    if model.counts_against(budget):
                        self._drop(leaves, leaf)
                        return True
            return self._whole.has_blocks and self._whole.drop_one()

    def _find(self, model: _Model, tokens: Sequence[Any]) -> Found:
        found = model.tree.find(tuple(tokens[:-1]))
        while _is_inside_an_image(tokens, found.length):
            found = model.tree.find(tuple(tokens[: list(tokens).index(tokens[found.length])]))
        # A sequence from which this one parts is no likelier to be wanted again.
        if found.length >= found.node.end - 1:
            self._touch(found.node)
        return found

    def _touch(self, node: Node) -> None:
        for leaves in (self._system, self._others):
            if node in leaves:
                leaves.move_to_end(node)

    def _model_for(self, key: Any, layout: Layout) -> _Model:
        """Caches in other pools take the place of all that a key had."""
        model = self._models.get(key)
        if model and model.layout.places != layout.places:
            for node in model.tree.nodes():
                for nodes in (self._system, self._others, self._to_thin):
                    nodes.pop(node, None)
            model = None
        if not model:
            windows = [store.ledger.window for store in layout.stores]
            spacing = state_spacing(layout.stores) if None in layout.places else None
            model = self._models[key] = _Model(key, Tree(windows, spacing), layout)
        return model

    def _take(self, model: _Model, node: Node) -> Hold:
        node.holds += 1
        self._holds.append(hold := Hold(model, node))
        self._whole_is_newer = False
        can_be_thinned = model.tree.spacing is not None or any(model.tree.windows)
        for one in node.path():
            self._system.pop(one, None)
            self._others.pop(one, None)
            if can_be_thinned:
                self._to_thin[one] = self._to_thin.pop(one, model)
        return hold

    def _keep_state(self, hold: Hold, state: State) -> None:
        budget = hold.model.layout.stores[0].budget
        with budget.lock:
            if budget.make_room({}, beside=state.nbytes):
                with self._lock:
                    hold.model.tree.set_state(hold.node, state)

    def _idle_bytes(self) -> int:
        total: int = self._whole.entries.nbytes
        for model in self._models.values():
            seen: set[Any] = set()
            for hold in self._holds:
                if hold.model is model:
                    model.bytes_of(hold.node.path(), seen)
            total += model.bytes_of(model.tree.nodes(), seen)
        return total

    def _by_rank(self) -> list[OrderedDict[Node, _Model]]:
        """System prompts go last, unless they are most of what is kept."""
        ranks = [self._others, self._system]
        return ranks[::-1] if len(self._system) > len(self._others) else ranks

    def _thin_one(self) -> int:
        """Returns at least the bytes that it has freed, and 0 only if nothing was left to thin."""
        for node, model in self._to_thin.items():
            most = model.bytes_of([node, *node.children.values()], set())
            self._thin(node)
            return most or 1
        return 0

    def _thin(self, node: Node) -> None:
        self._to_thin.pop(node).tree.thin(node)

    def _drop_a_sequence(self) -> int:
        """Returns at least the bytes that it has freed."""
        leaves = self._by_rank()[0]
        if leaves and (self._whole_is_newer or not len(self._whole.entries)):
            leaf, model = next(iter(leaves.items()))
            most = model.bytes_of([leaf], set())
            self._drop(leaves, leaf)
            return most
        held: int = self._whole.entries.nbytes
        self._whole.drop_one()
        return held

    def _drop(self, leaves: OrderedDict[Node, _Model], leaf: Node) -> None:
        """The tokens before its last message stay for now, as the next to go."""
        model = leaves.pop(leaf)
        self._to_thin.pop(leaf, None)
        parent = model.tree.remove(leaf)
        if parent.children or parent.holds:
            return
        if parent is model.tree.root:
            del self._models[model.key]  # With its layout, which keeps the pools alive.
        elif parent.kind == "system":
            self._system[parent] = model
        else:
            self._others[parent] = model
            self._others.move_to_end(parent, last=False)
