"""The prefixes whose keys the pool holds, as a radix tree over whole blocks.

Under block-causal attention a block's keys depend on the tokens up to its end, and on where blocks begin. So two
sequences can share slots as far as their tokens agree in whole blocks of one grid.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

NO_SLOTS = np.empty(0, np.int32)


class Grid(NamedTuple):
    block_length: int
    phase: int  # below `block_length`: blocks begin at this position, and at every `block_length` before and after

    def floor(self, position: int) -> int:
        """The start of the position's block."""
        return max(position - (position - self.phase) % self.block_length, 0)

    def block_end(self, position: int) -> int:
        return position + self.block_length - (position - self.phase) % self.block_length


@dataclass(eq=False, repr=False)
class Node:
    """Whole blocks that follow those of its parent."""

    parent: Node | None
    key: tuple[Grid, bytes]  # in the parent's `children`: the grid, and the first block's tokens
    start: int
    tokens: np.ndarray
    slots: np.ndarray
    users: int = 0  # the sequences that hold this node, or one below it
    children: dict[tuple[Grid, bytes], Node] = field(default_factory=dict)

    @property
    def stop(self) -> int:
        return self.start + len(self.slots)

    def path(self) -> list[Node]:
        """This node and those above it, up to the root."""
        nodes = [self]
        while (parent := nodes[-1].parent) is not None:
            nodes.append(parent)
        return nodes


class PrefixTree:
    def __init__(self) -> None:
        self.root = _root()
        # The nodes without users, the least recently used first. A node is released after all below it, so the first
        # is always a leaf.
        self.unused: OrderedDict[Node, None] = OrderedDict()
        self.unused_slots = 0

    def descend(self, node: Node, grid: Grid, tokens: np.ndarray) -> Node:
        """From a node that the caller holds, follows `tokens` as far as they are known, and holds that far too."""
        while node.stop < len(tokens) and (child := node.children.get(_key(grid, tokens, node.stop))):
            own = tokens[child.start : child.stop]
            differs = own != child.tokens[: len(own)]
            stop = grid.floor(child.start + (int(differs.argmax()) if differs.any() else len(own)))
            node = child if stop == child.stop else self._split(child, stop)
            if not node.users:
                self.unused.pop(node, None)
                self.unused_slots -= len(node.slots)
            node.users += 1
        return node

    def extend(self, node: Node, grid: Grid, tokens: np.ndarray, slots: np.ndarray) -> Node:
        """Adds the rest of `tokens` where `descend` has ended, and holds it. `slots` is the whole slot table."""
        start, stop = node.stop, len(tokens)
        if start >= stop:
            return node
        child = Node(node, _key(grid, tokens, start), start, tokens[start:].copy(), slots[start:stop].copy(), users=1)
        node.children[child.key] = child
        return child

    def release(self, node: Node) -> list[Node]:
        """Lets go of a node and those above it. Returns the ones that now have no user, the lowest first."""
        freed = []
        for each in node.path()[:-1]:
            each.users -= 1
            if not each.users:
                self.unused[each] = None
                self.unused_slots += len(each.slots)
                freed.append(each)
        return freed

    def cut(self, leaf: Node, stop: int) -> np.ndarray:
        """Ends an unused leaf at the last block boundary up to `stop`, and returns the slots that it loses."""
        keep = max(leaf.key[0].floor(stop) - leaf.start, 0)
        lost = leaf.slots[keep:]
        leaf.tokens, leaf.slots = leaf.tokens[:keep], leaf.slots[:keep]
        self.unused_slots -= len(lost)
        if not keep:
            assert leaf.parent is not None
            del leaf.parent.children[leaf.key], self.unused[leaf]
        return lost

    def evict(self, count: int) -> np.ndarray:
        """Gives up at least `count` slots, or all unused ones if those are fewer: the least recently used."""
        lost = [NO_SLOTS]
        while count > 0 and self.unused:
            leaf = next(iter(self.unused))
            lost.append(self.cut(leaf, leaf.stop - count))
            count -= len(lost[-1])
        return np.concatenate(lost)

    def forget(self) -> np.ndarray:
        """Gives up all unused slots. Held nodes stay with their holders, under a root that is no longer `root`."""
        self.root = _root()
        return self.evict(self.unused_slots)

    def _split(self, node: Node, stop: int) -> Node:
        """Moves the node's blocks before `stop` to a new parent, which it returns. Its holders keep the lower part."""
        assert node.parent is not None
        grid, size = node.key[0], stop - node.start
        # Copies, so that a short node does not keep a long one's arrays alive.
        upper = Node(node.parent, node.key, node.start, node.tokens[:size].copy(), node.slots[:size].copy(), node.users)
        node.parent.children[node.key] = upper
        node.parent, node.start, node.tokens, node.slots = upper, stop, node.tokens[size:], node.slots[size:]
        node.key = grid, node.tokens[: grid.block_length].tobytes()
        upper.children[node.key] = node
        return upper


def _root() -> Node:
    return Node(None, (Grid(1, 0), b""), 0, np.empty(0, np.int64), NO_SLOTS)


def _key(grid: Grid, tokens: np.ndarray, start: int) -> tuple[Grid, bytes]:
    return grid, tokens[start : grid.block_end(start)].tobytes()
