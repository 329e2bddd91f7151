"""As many of a run's responses as a page has room for, read without parsing the others.

Steps are spread evenly over the run. Groups are taken in one fixed order of their rows, whatever
their rewards, so that the sample is fair and the same prompts recur in it. Those that the folder
kept for their rewards come after each step's first, and are marked.
"""

import base64
import json
import math
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from baton.report.responses import Line, Vocabulary, prompt_of, response_of
from baton.report.runs import short, size_of
from baton.tracking.selection import row_rank

MOST_STEPS = 129  # where the run is too large to hold whole
_MOST_THUMBNAIL_BYTES = 200_000  # above any that baton writes
_READ_PER_BYTE = 100  # bytes of files that are scanned for one of the page
_GROUP = re.compile(rb'\{"id": "[^"]*", "group": "([^"]*)"(?:, "kept_as": "(\w+)")?')
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


class _GroupLines(NamedTuple):
    """Where a group lies in its file. Its lines follow each other."""

    group: str
    offset: int
    lines: int
    extreme: str | None  # "best" or "worst", if the folder has it only as that

    @property
    def row(self) -> str:
        return self.group.rpartition("-")[2]


@dataclass(slots=True)
class ResponseSample:
    """Chooses and reads the responses that one run shows on the page."""

    vocabulary: Vocabulary | None
    room: int  # the bytes that are left
    thumbnail_files: Mapping[str, Path] = field(default_factory=dict)  # by digest
    thumbnails: dict[str, str] = field(default_factory=dict)  # those in the page, in base64
    damaged: set[Path] = field(default_factory=set)
    is_crowded_out: bool = False  # not even one group of some files had room

    def take(
        self, files: Mapping[int, Path], room: int, sampled: Mapping[int, float]
    ) -> dict[str, Any]:
        """Groups from each step's file, in `room` bytes at most.

        `sampled` has each step's number of responses, of which its file may hold a part.
        """
        places = self._scan(files, room)
        fair = {step: [p for p in each if not p.extreme] for step, each in places.items()}
        visits = Counter(row for each in fair.values() for row in {place.row for place in each})
        queues = []
        for step, each in fair.items():
            each.sort(key=lambda place: (visits[place.row] == 1, row_rank(place.group)))
            extremes = [place for place in places[step] if place.extreme]
            queues.append([(step, place) for place in (*each[:1], *extremes, *each[1:])])
        kept: dict[int, dict[int, Any]] = {}
        floor, group_room = self.room - room, room // 12
        for step, place in (each for row in zip_longest(*queues) for each in row if each):
            if group := self._read(files[step], place, group_room):
                new = self._new_thumbnails(group, group_room)
                size = size_of(group) + 1 + 100 * (step not in kept) + (size_of(new) if new else 0)
                if self.room - size < floor:
                    self.is_crowded_out |= not kept
                    break
                self.room -= size
                self.thumbnails |= new
                kept.setdefault(step, {})[place.offset] = group
        steps: list[dict[str, Any]] = [
            {"step": step, "size": len(places[step]), "groups": [each[k] for k in sorted(each)]}
            for step, each in sorted(kept.items())
        ]
        for shown in steps:
            stored = sum(place.lines for place in places[shown["step"]])
            if stored < (count := sampled.get(shown["step"], 0)):
                shown |= {"stored": stored, "sampled": short(count)}
        return {"size": len(files.keys() | sampled.keys()), "files": len(files), "steps": steps}

    def _new_thumbnails(self, group: Mapping[str, Any], room: int) -> dict[str, str]:
        """Those that the page lacks, the prompt's first, for as long as they fit."""
        found = {}
        for digest in digests_in(group):
            if digest in self.thumbnails or not (path := self.thumbnail_files.get(digest)):
                continue
            with suppress(OSError), path.open("rb") as file:
                data = file.read(_MOST_THUMBNAIL_BYTES)
                if data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9"):  # a whole JPEG
                    text = base64.b64encode(data).decode()
                    if (room := room - len(text)) < 0:
                        break
                    found[digest] = text
        return found

    def _scan(self, files: Mapping[int, Path], room: int) -> dict[int, list[_GroupLines]]:
        """The steps come in an order of which any start is spread over the run."""
        steps, read = list(files), 0
        places: dict[int, list[_GroupLines]] = {}
        sizes = {step: _size(path) for step, path in files.items()}
        may_fit = sum(sizes.values()) <= 3 * room  # a page holds a response more tightly
        for index in islice(spread(len(steps)), None if may_fit else MOST_STEPS):
            step = steps[index]
            read += sizes[step]
            if read > _READ_PER_BYTE * room and len(places) >= 2:
                break
            try:
                places[step] = self._places(files[step])
            except FileNotFoundError:  # a resume has just removed it
                continue
        return places

    def _places(self, path: Path) -> list[_GroupLines]:
        places: list[_GroupLines] = []
        offset = 0
        with path.open("rb", buffering=2**20) as file:
            for text in file:
                match = _GROUP.match(text) if text.endswith(b"\n") else None
                if match:
                    group, reason = (each.decode(errors="replace") for each in match.groups(b""))
                else:
                    group, reason = self._group(path, text)
                if places and group in (None, places[-1].group):
                    places[-1] = places[-1]._replace(lines=places[-1].lines + 1)
                elif group is not None:
                    extreme = reason if reason in ("best", "worst") else None
                    places.append(_GroupLines(group, offset, 1, extreme))
                offset += len(text)
        return places

    def _group(self, path: Path, text: bytes) -> tuple[Any, Any]:
        line = self._parse(path, text)
        return (str(line["group"]), line.get("kept_as")) if line else (None, None)

    def _parse(self, path: Path, text: bytes) -> Line | None:
        try:
            line = json.loads(text)
            return line | {"group": line["group"], "reward": short(line["reward"])}
        except _DAMAGE:
            if text.strip() and text.endswith(b"\n"):  # else it is still being written
                self.damaged.add(path)
            return None

    def _read(self, path: Path, place: _GroupLines, room: int) -> dict[str, Any] | None:
        try:
            with path.open("rb") as file:
                return self._read_group(path, file, place, room)
        except FileNotFoundError:
            return None
        except _DAMAGE:
            self.damaged.add(path)
            return None

    def _read_group(
        self, path: Path, file: BinaryIO, place: _GroupLines, room: int
    ) -> dict[str, Any] | None:
        """One that outgrows `room` keeps its best, its worst, and ranks evenly between."""
        ranked, offset = [], file.seek(place.offset)
        for text in islice(file, place.lines):
            if line := self._parse(path, text):
                ranked.append((math.inf if line["reward"] is None else -line["reward"], offset))
            offset += len(text)
        ranked.sort()
        rewards = [-key for key, _ in ranked if key < math.inf]
        order = [*spread(len(rewards)), *range(len(rewards), len(ranked))]
        responses: dict[int, Any] = {}
        group: dict[str, Any] = {}
        for index in order:
            file.seek(ranked[index][1])
            line = json.loads(file.readline())
            group = group or prompt_of(line, self.vocabulary)
            response = response_of(line, self.vocabulary)
            room -= size_of(response)
            if room < 0 and len(responses) >= 2:
                break
            responses[index] = response
        if not responses:
            return None
        return group | {
            "id": place.group,
            "row": place.row,
            **({"extreme": place.extreme} if place.extreme else {}),
            "size": len(ranked),
            "mean": short(sum(rewards) / len(rewards)) if rewards else None,
            "responses": [responses[index] for index in sorted(responses)],
        }


def digests_in(group: Mapping[str, Any]) -> list[str]:
    turns = (turn for response in group["responses"] for turn in response["turns"])
    holders = (*group["prompt"], group, *turns)
    return list(dict.fromkeys(image[0] for each in holders for image in each.get("images", ())))


def spread(count: int) -> Iterator[int]:
    """All numbers below `count`: the two ends, the middle, the quarters and so on."""
    yield from sorted({0, count - 1}) if count else ()
    spans = deque([(0, count - 1)])
    while spans:
        low, high = spans.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            spans += [(low, middle), (middle, high)]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
