"""The radix tree over token ids. Each edge is one page of tokens, and only a leaf's is shorter."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress, count, islice
from operator import attrgetter, ne
from typing import Any

_TOKENS = attrgetter("tokens")
_SLICE = 256


@dataclass(eq=False, slots=True)
class HostCopy:
    """A page or a snapshot in host memory."""

    owner: "Node | Snapshot"
    nbytes: int
    readers: int = 0
    data: Any = None
    """Set by the engine, in the background."""

    @property
    def is_wanted(self) -> bool:
        return self.owner.host is self or self.readers > 0


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """A page of tokens, and where its K/V lies. With neither place it only leads to others."""

    parent: "Node | None" = None
    tokens: tuple[int, ...] = ()
    end: int = 0
    """How many tokens lead up to here, its own included."""
    key: bytes = b""
    """Stands for all those tokens, on disk."""
    children: list["Node"] = field(default_factory=list)
    """Sorted by tokens, so the one that shares most with a prompt lies beside the prompt."""
    page: int | None = None
    evictions: int = 0
    """Lets a reader in the background see that `page` was given away meanwhile."""
    host: HostCopy | None = None
    snapshots: int = 0
    used: int = 0
    """When, by a count of uses."""

    @property
    def has_page(self) -> bool:
        return self.page is not None or self.host is not None


@dataclass(eq=False, slots=True)
class Snapshot:
    """The state of a slot that is not in pages, after a node's tokens and then `tail`."""

    node: Node
    tail: tuple[int, ...]
    host: HostCopy | None = None
    for_disk: bool = False
    used: int = 0

    @property
    def length(self) -> int:
        return self.node.end + len(self.tail)


class PrefixTree:
    def __init__(self, page_tokens: int) -> None:
        self.root = Node()
        self._page_tokens = page_tokens

    def path(self, tokens: Sequence[int]) -> list[Node]:
        """The root, and then a node for each leading whole page of `tokens` that the tree has."""
        path = [self.root]
        for page in whole_pages(tokens, self._page_tokens):
            children = path[-1].children
            at = bisect_left(children, page, key=_TOKENS)
            if at == len(children) or children[at].tokens != page:
                break
            path.append(children[at])
        return path

    def nearest(self, parent: Node, tokens: tuple[int, ...]) -> tuple[Node | None, int]:
        """The child whose page starts with most of `tokens`, and with how many."""
        at = bisect_left(parent.children, tokens, key=_TOKENS)
        best, most = None, 0
        for child in parent.children[max(at - 1, 0) : at + 1]:
            if child.has_page and (shared := shared_length(child.tokens, tokens)) > most:
                best, most = child, shared
        return best, most

    def child(self, parent: Node, tokens: tuple[int, ...]) -> Node:
        """It is added if need be."""
        at = bisect_left(parent.children, tokens, key=_TOKENS)
        if at == len(parent.children) or parent.children[at].tokens != tokens:
            node = Node(parent, tokens, parent.end + len(tokens), chained(parent.key, tokens))
            parent.children.insert(at, node)
        return parent.children[at]

    def outgrown_by(self, node: Node) -> Node | None:
        """The short leaf, if any, whose tokens are the start of this node's."""
        assert node.parent
        siblings = node.parent.children
        at = bisect_left(siblings, node.tokens, key=_TOKENS)
        before = siblings[at - 1] if at else None
        return before if before and node.tokens[: len(before.tokens)] == before.tokens else None

    def prune(self, node: Node) -> None:
        """Remove a node that holds nothing, and then each ancestor that only led to it."""
        while (parent := node.parent) and not (node.has_page or node.children or node.snapshots):
            del parent.children[bisect_left(parent.children, node.tokens, key=_TOKENS)]
            node.parent, node = None, parent


def shared_with(snapshot: Snapshot, path: Sequence[Node], tokens: Sequence[int]) -> int:
    """How many leading tokens a snapshot has in common with `tokens`, whose path is given."""
    node, below = snapshot.node, snapshot.tail
    while node.parent and not _is_on(path, node):
        node, below = node.parent, node.tokens
    return node.end + shared_length(below, tokens[node.end : node.end + len(below)])


def _is_on(path: Sequence[Node], node: Node) -> bool:
    depth = node.end // len(node.tokens)
    return depth < len(path) and path[depth] is node


def whole_pages(tokens: Sequence[int], page_tokens: int) -> Iterator[tuple[int, ...]]:
    return zip(*[iter(tokens)] * page_tokens, strict=False)


def chained(key: bytes, tokens: Sequence[int]) -> bytes:
    """The key of a page, from the key of the page before it."""
    return hashlib.sha256(key + array("I", tokens).tobytes()).digest()


def page_keys(tokens: Sequence[int], page_tokens: int) -> list[bytes]:
    """The key of each whole page."""
    return list(accumulate(whole_pages(tokens, page_tokens), chained, initial=b""))[1:]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens the two have in common."""
    at, most = 0, min(len(first), len(second))
    # Slices compare much faster than their tokens one by one.
    while at + _SLICE < most and first[at : at + _SLICE] == second[at : at + _SLICE]:
        at += _SLICE
    return next(
        compress(count(at), map(ne, islice(first, at, most), islice(second, at, most))), most
    )
