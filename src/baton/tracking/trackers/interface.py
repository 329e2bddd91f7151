"""What a tracker is told, and what it answers."""

from typing import Any, Literal, NamedTuple, Protocol

from baton.records import Metrics

Ending = Literal["finished", "failed", "stopped"]
Sample = dict[str, Any]  # a row of the table


class RunInfo(NamedTuple):
    id: str  # stays the same across a resume
    folder: str
    project: str | None
    name: str | None
    config: dict[str, Any]  # without secrets


class Entry(NamedTuple):
    step: int
    metrics: Metrics
    samples: list[Sample]


class Opened(NamedTuple):
    place: str | None  # where a person finds the tracked run
    existed: bool | None  # None where the tracker cannot tell


class Tracker(Protocol):
    def open(self, run: RunInfo, next_step: int) -> Opened:
        """Start or continue the tracked run. If it can, it drops steps from `next_step` on."""

    def log(self, entry: Entry) -> None: ...

    def close(self, ending: Ending) -> None: ...
