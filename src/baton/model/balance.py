"""Share sequences out among ranks by cost, keeping those with a common prefix together."""

from collections.abc import Callable, Sequence

from baton.model.tree import shared_length
from baton.records import TokenIds


def balance(
    sequences: Sequence[TokenIds], ranks: int, cost: Callable[[int, int], float]
) -> list[list[int]]:
    """Each rank's indices, in rising order. The costliest share is as cheap as can be.

    `cost(index, known)` is the work for a sequence whose first `known` tokens its rank has
    computed already. Shares are runs in sorted order, so only their ends part a prefix.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    if ranks == 1 or not order:
        return [sorted(order), *([] for _ in range(ranks - 1))]
    neighbours = [sequences[index] for index in order]
    alone = [cost(index, 0) for index in order]
    after = list(map(cost, order, [0, *map(shared_length, neighbours, neighbours[1:])]))

    def runs(limit: float) -> list[list[int]]:
        found: list[list[int]] = []
        room = -1.0
        for index, first, following in zip(order, alone, after, strict=True):
            if following > room:
                found.append([])
                room = limit - first + following
            found[-1].append(index)
            room -= following
        return found

    low, high = max(alone), sum(alone) + 1
    while high - low > 1e-4 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if len(runs(middle)) <= ranks else (middle, high)
    shares = [sorted(run) for run in runs(high)]
    return shares + [[] for _ in range(ranks - len(shares))]
