"""Which slots of the KV cache are free, and which hold prefixes that sequences can share."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor


@dataclass(eq=False, slots=True)
class Node:
    """A run of tokens that follows its parent's."""

    parent: "Node | None"
    tokens: np.ndarray
    slots: np.ndarray
    start: int  # the first token's position
    users: int = 0  # sequences that run through it
    children: dict[int, "Node"] = field(default_factory=dict)  # by their first token
    hidden: Tensor | None = None  # the last token's state, for late siblings

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def lineage(self) -> Iterator["Node"]:
        """It and its ancestors, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class RadixTree:
    """A prefix that nobody uses stays until its slots are needed, and then goes from its end."""

    def __init__(self, slots: int) -> None:
        # A stack. The host commits a page when it is first written, so freed slots go out first.
        self._free = np.arange(slots, dtype=np.int32)[::-1].copy()
        self._free_count = self.available = slots  # the latter counts unused prefixes too
        self.root = Node(None, self._free[:0], self._free[:0], 0)
        self._unused_leaves: OrderedDict[Node, None] = OrderedDict()  # the oldest first

    def __del__(self) -> None:
        """Nodes form cycles, which would keep their tensors until the collector came by."""
        nodes = [self.root]
        while nodes:
            children = nodes.pop().children
            nodes += children.values()
            children.clear()

    def match(self, node: Node, tokens: np.ndarray) -> Node:
        """The node that ends where `tokens`, as they follow `node`, leave the tree."""
        while len(tokens) and (child := node.children.get(int(tokens[0]))):
            differs = child.tokens[: len(tokens)] != tokens[: len(child.tokens)]
            count = int(differs.argmax()) if differs.any() else len(differs)
            if count < len(child.tokens):
                return self._split(node, child, count)
            node, tokens = child, tokens[count:]
        return node

    def add(self, parent: Node, tokens: np.ndarray, slots: np.ndarray) -> Node:
        """Hand over taken slots, as an unused node. No child may begin with its first token."""
        if not len(tokens):
            return parent
        node = parent.children[int(tokens[0])] = Node(parent, tokens, slots.copy(), parent.end)
        self._unused_leaves.pop(parent, None)
        self._unused_leaves[node] = None
        self.available += len(slots)
        return node

    def use(self, last: Node) -> None:
        self._unused_leaves.pop(last, None)
        for node in last.lineage():
            self.available -= 0 if node.users else len(node.slots)
            node.users += 1

    def leave(self, last: Node) -> None:
        for node in last.lineage():
            node.users -= 1
            self.available += 0 if node.users else len(node.slots)
        if last.parent and not (last.users or last.children):
            self._unused_leaves[last] = None

    def take(self, count: int) -> np.ndarray:
        """So many of the `available` slots. The result is valid until the next call."""
        while self._free_count < count:
            self._evict(count - self._free_count)
        self._free_count -= count
        self.available -= count
        return self._free[self._free_count :][:count][::-1]

    def give_back(self, slots: np.ndarray) -> None:
        self._push(slots)
        self.available += len(slots)

    def _push(self, slots: np.ndarray) -> None:
        self._free[self._free_count :][: len(slots)] = slots[::-1]
        self._free_count += len(slots)

    def _split(self, parent: Node, node: Node, count: int) -> Node:
        first = Node(parent, node.tokens[:count], node.slots[:count], node.start, node.users)
        parent.children[int(first.tokens[0])] = node.parent = first
        node.tokens, node.slots, node.start = node.tokens[count:], node.slots[count:], first.end
        first.children[int(node.tokens[0])] = node
        return first

    def _evict(self, most: int) -> None:
        leaf = next(iter(self._unused_leaves))
        self._push(leaf.slots[-most:])
        if most < len(leaf.slots):
            leaf.tokens, leaf.slots, leaf.hidden = leaf.tokens[:-most], leaf.slots[:-most], None
            return
        parent = leaf.parent
        assert parent is not None
        del self._unused_leaves[leaf], parent.children[int(leaf.tokens[0])]
        if parent.parent and not (parent.users or parent.children):
            self._unused_leaves[parent] = None
            self._unused_leaves.move_to_end(parent, last=False)
