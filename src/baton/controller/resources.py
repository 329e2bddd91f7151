"""A cluster's nodes and pools, and how processes are fitted into the `room` left on each node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from baton.errors import ClusterError


class ClusterLostError(ClusterError):
    """The cluster itself has stopped, so new workers would do no better."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """A machine of a cluster, with its resources."""

    id: str  # as in `WorkerGroup.nodes`
    address: str
    total: Mapping[str, float]  # by Ray's names: CPU, GPU, memory, ...
    free: Mapping[str, float]


class ResourcePool:
    """Slots for workers: `store` says how many on each node."""

    def __init__(self, store: Sequence[int]) -> None:
        self.store = list(store)

    @property
    def world_size(self) -> int:
        return sum(self.store)


def divide(size: int, room: Sequence[int]) -> list[int] | None:
    """Processes per node: on as few nodes as possible, and as evenly as those allow."""
    largest = sorted(room, reverse=True)
    needed = next((n for n, slots in enumerate(accumulate(largest), 1) if slots >= size), None)
    if needed is None:
        return None
    counts: list[int] = []
    for left in range(needed, 0, -1):  # the smallest first: larger ones take what it cannot
        counts.insert(0, min(largest[left - 1], (size - sum(counts)) // left))
    return counts


def place(counts: Sequence[int], room: Mapping[str, int], packs: bool = False) -> list[str] | None:
    """A node for each count: one of its own where that works, unless it `packs` them."""
    for apart in (False,) if packs else (True, False):
        left, chosen = dict(room), dict[int, str]()
        for entry in sorted(range(len(counts)), key=lambda entry: -counts[entry]):
            fitting = [node for node in left if left[node] >= counts[entry]]
            if not fitting:
                break
            node = min(fitting, key=lambda node: (apart and left[node] < room[node], left[node]))
            chosen[entry] = node
            left[node] -= counts[entry]
        else:
            return [chosen[entry] for entry in range(len(counts))]
    return None
