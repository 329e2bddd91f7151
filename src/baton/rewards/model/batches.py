"""Cut rows into batches, and share those out. The number of ranks never changes a batch."""

from collections.abc import Sequence


def share_batches(lengths: Sequence[int], tokens: int, ranks: int) -> list[list[list[int]]]:
    """Each rank's batches of row numbers. With padding, one has at most `tokens`, or one row."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    shares: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads, first = [0] * ranks, 0
    while first < len(order):
        width = lengths[order[first]]
        batch = order[first : first + max(tokens // width, 1)]
        batch = [row for row in batch if 2 * lengths[row] >= width]  # or it is mostly padding
        rank = loads.index(min(loads))
        shares[rank].append(batch)
        loads[rank] += width * len(batch)
        first += len(batch)
    return shares
