"""Fit processes onto nodes. `room` is how many more each node can take."""

from collections.abc import Mapping, Sequence


def divide(size: int, room: Sequence[int]) -> list[int] | None:
    """Processes per node: on as few nodes as possible, and as evenly as those allow."""
    largest = sorted(room, reverse=True)
    needed = next((n for n in range(1, len(room) + 1) if sum(largest[:n]) >= size), None)
    if needed is None:
        return None
    counts: list[int] = []
    for left in range(needed, 0, -1):  # the smallest first: larger ones take what it cannot
        counts.insert(0, min(largest[left - 1], (size - sum(counts)) // left))
    return counts


def place(counts: Sequence[int], room: Mapping[str, int]) -> list[str] | None:
    """A node for each count: one of its own where that works, and else a shared one."""
    for apart in (True, False):
        left, chosen = dict(room), dict[int, str]()
        for entry in sorted(range(len(counts)), key=lambda entry: -counts[entry]):
            fitting = [node for node in left if left[node] >= counts[entry]]
            if not fitting:
                break
            node = min(fitting, key=lambda node: (apart and node in chosen.values(), left[node]))
            chosen[entry] = node
            left[node] -= counts[entry]
        else:
            return [chosen[entry] for entry in range(len(counts))]
    return None
