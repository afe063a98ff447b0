"""A radix tree of the token sequences whose keys are kept. It knows nothing of MLX.

A *lane* is the layers that share their blocks: those of one model that have one window.
"""

import weakref
from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

from .. import sequences
from ..blocks import BLOCK_SIZE, Block, blocks_for

# One lane's blocks, in the order of their tokens. A window's may have gaps.
Blocks = list[Block | None]

# The newest states of a sequence are all kept, since its next turn or an edit will want one.
_RECENT_STATES = 4

# So are the unquantized tokens beside 4-bit pools, at the ends of its last prompt and its reply.
_RECENT_ENDS = 2


def common_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))


class State(NamedTuple):
    """The recurrent layers' caches, after some number of tokens."""

    caches: list[Any]
    nbytes: int


class Node:
    """A run of tokens. A block in which it meets its parent is in both, as their own version."""

    __slots__ = (
        "__weakref__", "_parent", "children", "holds", "kind", "lanes", "recent", "start", "state",
        "tokens",
    )  # fmt: skip

    def __init__(self, start: int, tokens: tuple[Any, ...], lanes: list[Blocks]) -> None:
        self.start, self.tokens, self.lanes = start, tokens, lanes
        self.children: dict[Any, Node] = {}  # By their first token.
        self.state: State | None = None  # At its end.
        self.recent: dict[int, sequences.Sequence] = {}  # At its end too, by lane.
        self.kind: str | None = None  # Of the message that ends with it, if one does.
        self.holds = 0  # The running requests that have got as far as its end.
        # Weak, so that a tree that is dropped frees its blocks at once.
        self._parent: weakref.ref[Node] | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def parent(self) -> "Node | None":
        return self._parent() if self._parent else None

    def adopt(self, child: "Node") -> None:
        self.children[child.tokens[0]] = child
        child._parent = weakref.ref(self)

    def path(self) -> list["Node"]:
        """From the first tokens down to it. The root has none, and is left out."""
        nodes, node = [], self
        while parent := node.parent:
            nodes.append(node)
            node = parent
        return nodes[::-1]

    def recent_until(self, length: int) -> dict[int, sequences.Sequence]:
        cut = {lane: sequences.recent_until(one, length) for lane, one in self.recent.items()}
        return {lane: one for lane, one in cut.items() if one}

    def is_landmark(self) -> bool:
        """Whether requests end or part here, or within a block of here."""
        if self.holds or self.kind == "system" or len(self.children) != 1:
            return True
        (child,) = self.children.values()
        return len(child.tokens) < BLOCK_SIZE and len(child.children) != 1


class Found(NamedTuple):
    """The longest prefix of some tokens that can be run on from."""

    length: int
    lanes: list[tuple[int, tuple[Block, ...]]]  # Each one's first token, and its blocks from there.
    state: State | None
    node: Node
    matched: int  # The tokens that are known. It is more if a state or a window is missing.


class Tree:
    """`spacing` is None without recurrent layers, and else the tokens that are worth a state."""

    def __init__(self, windows: list[int | None], spacing: int | None) -> None:
        self.windows, self.spacing = windows, spacing
        self.root = Node(0, (), [[] for _ in windows])
        self.state_bytes = 0

    def nodes(self) -> Iterator[Node]:
        pending = list(self.root.children.values())
        while pending:
            yield (node := pending.pop())
            pending += node.children.values()

    def match(self, tokens: tuple[Any, ...]) -> tuple[Node, int]:
        """The last node that has some of the tokens, and how many of them the tree has."""
        node = self.root
        while node.end < len(tokens) and (child := node.children.get(tokens[node.end])):
            node, theirs = child, tokens[child.start : child.end]
            if theirs != child.tokens:
                return child, child.start + common_length(theirs, child.tokens)
        return node, node.end

    def find(self, tokens: tuple[Any, ...]) -> Found:
        last, matched = self.match(tokens)
        path = last.path()
        while path:
            node = path[-1]
            length = min(node.end, matched)
            has_state = self.spacing is None or (node.state and length == node.end)
            if has_state and (lanes := self._lanes(path, length)):
                return Found(length, lanes, node.state, node, matched)
            path.pop()
        return Found(0, [], None, self.root, matched)

    def _lanes(self, path: list[Node], length: int) -> list[tuple[int, tuple[Block, ...]]] | None:
        """None if a window has a gap."""
        found = []
        for lane, window in enumerate(self.windows):
            blocks: list[Any] = []
            for node in path:
                blocks[node.start // BLOCK_SIZE :] = node.lanes[lane]
            del blocks[blocks_for(length) :]
            first = len(blocks) - blocks[::-1].index(None) if None in blocks else 0
            if first * BLOCK_SIZE > max(length - (window or length), 0):
                return None
            found.append((first * BLOCK_SIZE, tuple(blocks[first:])))
        return found

    def insert(self, tokens: tuple[Any, ...], lanes: list[Blocks]) -> Node:
        """Returns the node that ends with the tokens. Where the tree has a block, that stays."""
        node, matched = self.match(tokens)
        if matched < node.end:
            node = self._split(node, matched)
        for known in node.path():
            for own, given in zip(known.lanes, lanes, strict=True):
                if None in own:
                    others = given[known.start // BLOCK_SIZE :]
                    own[:] = [a or b for a, b in zip(own, others, strict=False)]
        if matched < len(tokens):
            rest = [blocks[matched // BLOCK_SIZE :] for blocks in lanes]
            node.adopt(leaf := Node(matched, tokens[matched:], rest))
            node = leaf
        return node

    def compact(self, last: Node) -> list[Node]:
        """Spaces out the states on the way to a node, and joins nodes that need not be apart.

        Returns the nodes that are gone.
        """
        path, previous = last.path(), 0
        for node in [one for one in path if one.state][:-_RECENT_STATES]:
            if node.is_landmark() or node.end - previous >= (self.spacing or 0):
                previous = node.end
            else:
                self.set_state(node, None)
        for node in [one for one in path if one.recent][:-_RECENT_ENDS]:
            if not (node.is_landmark() or node.state):
                node.recent = {}
        gone = [node for node in path[:-1] if not (node.kind or node.state or node.is_landmark())]
        for node in gone:
            self._join(node)
        return gone

    def thin(self, node: Node) -> None:
        """Drops what only a request that parts from the others here would want."""
        if not node.is_landmark() and all(one.children for one in node.children.values()):
            self.set_state(node, None)
            node = self._join(node)
        for blocks, window in zip(node.lanes, self.windows, strict=True):
            if window:
                # A lookup leaves out a prompt's last token, so the window begins one earlier.
                passed = max((node.end - 1 - window) // BLOCK_SIZE - node.start // BLOCK_SIZE, 0)
                blocks[:passed] = [None] * passed

    def remove(self, leaf: Node) -> Node:
        """Returns its parent."""
        parent = leaf.parent
        assert parent is not None
        self.set_state(leaf, None)
        del parent.children[leaf.tokens[0]]
        leaf.lanes, leaf.recent = [], {}
        return parent

    def set_state(self, node: Node, state: State | None) -> None:
        self.state_bytes += (state.nbytes if state else 0) - (
            node.state.nbytes if node.state else 0
        )
        node.state = state

    def _split(self, node: Node, at: int) -> Node:
        """Returns the new first part. The node stays the one that others hold: the last part."""
        parent, first = node.parent, node.start // BLOCK_SIZE
        assert parent is not None
        lanes = [blocks[: blocks_for(at) - first] for blocks in node.lanes]
        head = Node(node.start, node.tokens[: at - node.start], lanes)
        head.recent = node.recent_until(at)
        node.lanes = [blocks[at // BLOCK_SIZE - first :] for blocks in node.lanes]
        node.start, node.tokens = at, node.tokens[at - node.start :]
        parent.adopt(head)
        head.adopt(node)
        return head

    def _join(self, node: Node) -> Node:
        """Its only child takes its tokens over, and is returned."""
        parent, (child,) = node.parent, node.children.values()
        assert parent is not None
        whole = child.start // BLOCK_SIZE - node.start // BLOCK_SIZE
        child.lanes = [a[:whole] + b for a, b in zip(node.lanes, child.lanes, strict=True)]
        child.start, child.tokens = node.start, node.tokens + child.tokens
        parent.adopt(child)
        node.lanes, node.recent = [], {}
        return child
