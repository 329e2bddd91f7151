"""How far the compressed files of one source may unpack.

No ratio alone tells real data from a bomb: rows that share a long system prompt compress as well.
So each measure has a floor, up to which anything goes, and only beyond it a rate.
"""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from baton.errors import DataError


class Limit(NamedTuple):
    floor: int
    per_stored_byte: int


LIMITS = {
    "bytes": Limit(2 * 2**30, 1000),
    "values": Limit(50_000_000, 100),
    "rows": Limit(2_000_000, 1),
}


def is_within_rate(measure: str, amount: int, stored: int) -> bool:
    _, rate = LIMITS[measure]
    return amount <= rate * stored


class Allowance:
    """One for all the files, or many small ones would each get the floor."""

    def __init__(self) -> None:
        self._stored = 0
        self._taken: Counter[str] = Counter()

    def credit(self, path: Path) -> None:
        """For a file as it is stored, and not for one that came out of an archive."""
        self._stored += path.stat().st_size

    def left(self, measure: str) -> int:
        return self._limit(measure) - self._taken[measure]

    def check(self, name: str, **amounts: int) -> None:
        for measure, amount in amounts.items():
            if amount > self.left(measure):
                files = "with the files before it, " if self._taken[measure] else ""
                raise DataError(
                    f"{name}: {files}{self._stored:,} bytes unpack to more than "
                    f"{self._limit(measure):,} {measure}, which is the limit for compressed data "
                    "of that size. If the data is what you expect, store it as plain JSON lines."
                )

    def take(self, name: str, **amounts: int) -> None:
        self.check(name, **amounts)
        self._taken.update(amounts)

    def _limit(self, measure: str) -> int:
        floor, rate = LIMITS[measure]
        return max(floor, rate * self._stored)
