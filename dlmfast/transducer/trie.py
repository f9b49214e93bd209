"""The vocabulary as a trie. The tokens are sorted by their bytes, so each node is a range of them."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .fst import END


@dataclass(frozen=True, slots=True)
class Node:
    """The sorted tokens from `start` to `stop`, which share `depth` bytes and all have more."""

    start: int
    stop: int
    depth: int
    finished: int | None = None  # at depth 0: the token that has just ended, which joins the context


class Children(NamedTuple):
    """A node's range, cut by the next byte. A token that ends with that byte is a child of its own."""

    offsets: np.ndarray  # where each child's tokens begin within the range
    labels: np.ndarray
    nodes: np.ndarray
    between: np.ndarray  # whether the child lies between two tokens


class Trie:
    """An end token is spelled as the one symbol END. Tokens without bytes are left out."""

    def __init__(self, tokens: Sequence[bytes | None], end_ids: Collection[int]) -> None:
        spellings = {index: token.decode("latin-1") for index, token in enumerate(tokens) if token}
        spellings.update(dict.fromkeys(end_ids, chr(END)))
        self.ids = np.array(sorted(spellings, key=spellings.__getitem__))
        self.spellings = [spellings[index] for index in self.ids.tolist()]
        self.labels = set(map(ord, set("".join(self.spellings))))
        self.root = Node(0, len(self.ids), 0)
        self._children: dict[tuple[int, int], Children] = {}

    def children(self, node: Node) -> Children:
        key = node.start, node.depth
        if key not in self._children:
            self._children[key] = self._split(node)
        return self._children[key]

    def _split(self, node: Node) -> Children:
        depth, start = node.depth + 1, node.start
        children = []
        while start < node.stop:
            prefix = self.spellings[start][:depth]
            if prefix == self.spellings[start]:
                stop, child = start + 1, Node(0, len(self.ids), 0, int(self.ids[start]))
            else:
                stop = bisect.bisect_right(self.spellings, prefix, start, node.stop, key=lambda each: each[:depth])
                child = Node(start, stop, depth)
            children.append((start - node.start, ord(prefix[-1]), child, child.depth == 0))
            start = stop
        return Children(*map(np.array, zip(*children, strict=True)))
