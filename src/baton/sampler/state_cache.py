"""The recurrent states of a hybrid: one for each running sequence, and snapshots of prefixes.

A state cannot be taken back, so a cached prefix is of use only up to a node that has a snapshot.
Those are taken where contexts end and where they part, and the least recently used give way.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from baton.attention.recurrent.interface import FIRST_SLOT, ZEROS
from baton.device.memory import upload
from baton.model.cost import ADMISSION_STATES
from baton.sampler.radix_tree import Node


class StateCache:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._pools: dict[int, Tensor] = {}
        self.clear()

    def clear(self) -> None:
        self._free = list(range(FIRST_SLOT, FIRST_SLOT + self.slots))[::-1]
        # By a node and its end, which moves when the node loses tokens.
        self._snapshots: OrderedDict[tuple[Node, int], int] = OrderedDict()
        self._reserved: dict[Node, int] = {}  # for admitted sequences, until they `start`
        self._unfilled: set[Node] = set()

    @property
    def has_room(self) -> bool:
        return len(self._free) + len(self._snapshots) >= ADMISSION_STATES

    def admit(self, known: Node, node: Node) -> int:
        """A slot for a sequence whose context ends at `node`, and was in the tree up to `known`."""
        for each in node.lineage():
            if (each, each.end) in self._snapshots:
                self._snapshots.move_to_end((each, each.end))
                break
        for each in (known, node):
            if each.parent and each not in self._reserved:
                slot = self._snapshots.pop((each, each.end), None)
                self._reserved[each] = self._take() if slot is None else slot
                if slot is None:
                    self._unfilled.add(each)
        if node.hidden is None:
            self._unfilled.add(node)
        return self._take()

    def fills(self) -> list[tuple[Node, int, tuple[int, int]]]:
        """Nodes to fill in, parents first, each with its first position and its two slots."""
        found = []
        for node in sorted(
            filter(self._unfilled.__contains__, self._reserved), key=lambda n: n.end
        ):
            assert node.parent
            bases = ((each.end, self._slot(each)) for each in node.parent.lineage())
            start, source = next((base for base in bases if base[1] != ZEROS), (0, ZEROS))
            found.append((node, start, (source, self._reserved[node])))
        return found

    def start(self, sequences: Sequence[tuple[int, Node]]) -> None:
        """Once all is filled in, give each admitted sequence's slot the state of its node."""
        pairs = [(slot, self._reserved[node]) for slot, node in sequences]
        for number, pool in enumerate(self._pools.values()):
            if not number:
                targets, sources = upload(pairs, pool.device).T
            pool.index_copy_(0, targets, pool.index_select(0, sources))
        self._snapshots |= {(node, node.end): slot for node, slot in self._reserved.items()}
        self._reserved, self._unfilled = {}, set()

    def release(self, slot: int, node: Node | None, shared: int) -> None:
        """With a `node`, the slot has the state at its end, and stays as its snapshot.

        Its earlier ones are then the first to give way, but for those that its group has `shared`.
        """
        for each in node.lineage() if node else ():
            if each is not node and each.end > shared and (each, each.end) in self._snapshots:
                self._snapshots.move_to_end((each, each.end), last=False)
        if node and self._slot(node) == ZEROS:
            self._snapshots[node, node.end] = slot
        else:
            self._free.append(slot)

    def pool(self, device: torch.device, layer: int, shape: tuple[int, ...]) -> Tensor:
        if layer not in self._pools:
            size = FIRST_SLOT + self.slots, *shape
            self._pools[layer] = torch.empty(size, dtype=torch.float32, device=device)
            self._pools[layer][:FIRST_SLOT] = 0
        return self._pools[layer]

    def _slot(self, node: Node) -> int:
        return self._reserved.get(node) or self._snapshots.get((node, node.end), ZEROS)

    def _take(self) -> int:
        return self._free.pop() if self._free else self._snapshots.popitem(last=False)[1]
