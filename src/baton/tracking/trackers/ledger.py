"""Which steps a tracker has, so that a resumed run sends none twice and leaves none out."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from baton.tracking.files import replace_file
from baton.tracking.trackers.interface import Entry

_TIMINGS = ("time/", "timing_s/", "perf/")  # all that differs when a step is done again alike


class Ledger:
    """A file with a line for each delivery: the step, and a checksum of its metrics."""

    def __init__(self, path: Path) -> None:
        self._path, self._sent = path, dict[int, str]()
        self.exists = path.exists()
        with suppress(OSError, ValueError):  # a kill may leave half a line
            for step, checksum in map(str.split, path.read_text().splitlines()):
                self._sent[int(step)] = checksum

    @property
    def next_step(self) -> int:
        return max(self._sent, default=-1) + 1

    def has(self, entry: Entry) -> bool:
        return self._sent.get(entry.step) == _checksum(entry)

    def add(self, entry: Entry) -> None:
        self._sent[entry.step] = checksum = _checksum(entry)
        with self._path.open("a") as file:
            file.write(f"{entry.step} {checksum}\n")

    def forget_after(self, step: int) -> None:
        self._sent = {each: checksum for each, checksum in self._sent.items() if each <= step}

    def assume(self, entries: Iterable[Entry]) -> None:
        self._sent = {entry.step: _checksum(entry) for entry in entries}

    def write(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        replace_file(self._path, [f"{step} {checksum}\n" for step, checksum in self._sent.items()])
        self.exists = True


def _checksum(entry: Entry) -> str:
    kept = {key: float(v) for key, v in entry.metrics.items() if not key.startswith(_TIMINGS)}
    return xxh3_64_hexdigest(json.dumps(kept, sort_keys=True).encode())
