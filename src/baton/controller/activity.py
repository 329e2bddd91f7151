"""What a worker's process is doing, read from another thread while its own is stuck."""

import sys
import threading
import time
import traceback
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from baton.controller.worker import seconds_since_progress

_MAX_FRAMES = 12


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    idle_s: float  # since the last `report_progress`
    failed_ago_s: float | None  # an age, since the nodes' clocks differ
    collectives: int | None  # how many it has entered; None without torch.distributed
    stack: str  # empty when no call is running


class Activity:
    """The calls in progress. `entry` is the file whose frames lie just above a worker's own."""

    def __init__(self, entry: str) -> None:
        self.threads: set[int] = set()  # those inside a plain method
        self.coroutines: dict[Coroutine[Any, Any, Any], int] = {}  # with their loop's thread
        self._entry = entry
        self._failed_at: dict[str, float] = {}

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        self.threads.add(thread)
        try:
            return function(*args, **kwargs)
        finally:
            self.threads.discard(thread)

    async def follow(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        self.coroutines[coroutine] = threading.get_ident()
        try:
            return await coroutine
        finally:
            del self.coroutines[coroutine]

    def note_failure(self, method: str) -> None:
        self._failed_at[method] = time.monotonic()

    def status(self, method: str) -> Status:
        failed_at = self._failed_at.get(method)
        return Status(
            idle_s=seconds_since_progress(),
            failed_ago_s=None if failed_at is None else time.monotonic() - failed_at,
            collectives=_collectives_entered(),
            stack=self._stack(),
        )

    def _stack(self) -> str:
        coroutines = dict(self.coroutines)
        busy = [*self.threads, *(coroutines[each] for each in coroutines if _is_running(each))]
        frames: list[FrameType] = []
        if busy:
            for frame, _ in traceback.walk_stack(sys._current_frames().get(busy[0])):
                if frame.f_code.co_filename in (self._entry, __file__):
                    break
                frames.insert(0, frame)
        elif coroutines:
            frames = list(_awaited_frames(next(iter(coroutines))))
        lines = [(frame, frame.f_lineno) for frame in frames[-_MAX_FRAMES:]]
        text = "".join(traceback.StackSummary.extract(lines).format()).rstrip()
        return text or ("  (in compiled code)" if busy else "")


def _is_running(coroutine: Any) -> bool:
    return coroutine.cr_running


def _awaited_frames(coroutine: Any) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await


def _collectives_entered() -> int | None:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    # The counter is private, and torch may be half imported. A stall is reported without it.
    with suppress(AttributeError, RuntimeError):
        if c10d is not None and c10d.is_initialized():
            return sum(group._get_sequence_number_for_group() for group in list(c10d._world.pg_map))
    return None
