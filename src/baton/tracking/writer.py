"""A thread that writes a folder's files in order, while the loop goes on."""

import math
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

WAIT_S = 600.0
STOP_S = 10.0  # for all waits together, once the command is to stop
_POLL_S = 0.1

Job = Callable[[], object]


class LateError(Exception):
    """The writer has not caught up in time."""


class Writer:
    """Runs jobs in order. One that raises holds up the rest, until a wait tries it again."""

    def __init__(self, is_stopping: Callable[[], bool]) -> None:
        self.is_closed = False  # a long job looks at it now and then
        self._is_stopping, self._give_up_at = is_stopping, math.inf
        self._jobs: deque[Job] = deque()
        self._done = 0
        self._batch_ends = deque([0, 0, 0], maxlen=3)  # as counts of jobs
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name="baton-writer", daemon=True).start()

    def add(self, *jobs: Job, is_new_batch: bool = True) -> None:
        with self._changed:
            self._jobs += jobs
            if is_new_batch:
                self._batch_ends.append(0)
            self._batch_ends[-1] = self._done + len(self._jobs)
            self._changed.notify_all()

    def has_written(self, but: int = 0) -> bool:
        """Whether all batches are done, `but` for up to two of the newest."""
        return self._done >= self._batch_ends[-1 - but]

    def wait(self, but: int = 0, timeout_s: float | None = None) -> None:
        """Until `has_written`. Raises what a job raised, or `LateError`."""
        timeout_s = WAIT_S if timeout_s is None else timeout_s
        deadline = monotonic() + timeout_s
        with self._changed:
            if not self.has_written(but):
                self._error = None
                self._changed.notify_all()
            while not self.has_written(but):
                if self._error:
                    raise self._error
                if self._is_stopping():
                    self.hurry()
                if monotonic() >= min(deadline, self._give_up_at) or self.is_closed:
                    raise LateError
                self._changed.wait(_POLL_S)

    def hurry(self) -> None:
        self._give_up_at = min(self._give_up_at, monotonic() + STOP_S)

    def close(self) -> None:
        """Drop the jobs that are left."""
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.is_closed or (self._jobs and not self._error))
                if self.is_closed:
                    return self._jobs.clear()
            error = None
            try:
                self._jobs[0]()
            except BaseException as raised:
                error = raised
            with self._changed:
                self._error = error
                if not error:
                    self._jobs.popleft()
                    self._done += 1
                self._changed.notify_all()
