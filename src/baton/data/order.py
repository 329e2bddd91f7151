"""The order in which training visits prompts."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from xxhash import xxh3_64_intdigest

from baton.records import Draw, Prompt


def draws(
    prompts: Sequence[Prompt], start: int, count: int, *, seed: int, shuffle: bool
) -> list[Draw]:
    order = visits(len(prompts), start, count, seed=seed, shuffle=shuffle)
    return [Draw(prompts[index], epoch) for epoch, index in order]


def visits(
    size: int, start: int, count: int, *, seed: int, shuffle: bool
) -> Iterator[tuple[int, int]]:
    """The epoch and the row at positions `start` to `start + count` of an endless stream.

    The result depends on the arguments alone, so a position is all that a resumed run needs.
    """
    for position in range(start, start + count):
        epoch, offset = divmod(position, size)
        yield epoch, _permutation(size, seed, epoch)[offset] if shuffle else offset


@lru_cache(maxsize=4)
def _permutation(size: int, seed: int, epoch: int) -> tuple[int, ...]:
    # A hash is fixed by its specification, where a library's shuffle may change with its version.
    def rank(index: int) -> int:
        return xxh3_64_intdigest(b"%d:%d:%d" % (seed, epoch, index))

    return tuple(sorted(range(size), key=rank))
