"""Bring entries to one tracker from a thread, so that training never waits for it."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from time import monotonic

from baton.support.secrets import hide
from baton.tracking.trackers.function import CallFailed, FunctionTracker
from baton.tracking.trackers.interface import Ending, Entry, RunInfo
from baton.tracking.trackers.ledger import Ledger
from baton.tracking.trackers.process import HostedTracker

logger = logging.getLogger(__name__)

RETRY_S = 60.0
_MOST_TABLES = 100  # that wait for a tracker; the metrics are in memory anyway
_MOST_WARNINGS = 3


class Courier:
    def __init__(
        self,
        tracker: HostedTracker | FunctionTracker,
        run: RunInfo,
        ledger: Ledger,
        earlier: Sequence[Entry],
        timeout_s: float,
    ) -> None:
        self._tracker, self._run, self._ledger = tracker, run, ledger
        self._earlier, self._timeout_s = earlier, timeout_s
        self._queue: SimpleQueue[Entry | None] = SimpleQueue()
        self._next: list[Entry | None] = []  # taken from the queue, and not yet delivered
        self._tables = threading.Semaphore(_MOST_TABLES)
        self._busy_since: float | None = None
        self._said: set[str] = set()
        self._ending: Ending = "finished"
        self._is_ending, self._is_abandoned = threading.Event(), False
        for entry in earlier:
            self._queue.put(entry)
        self._thread = threading.Thread(target=self._serve, name="baton-tracker", daemon=True)
        self._thread.start()

    def send(self, entry: Entry) -> None:
        has_room = entry.samples and self._tables.acquire(blocking=False)
        self._queue.put(entry if has_room else entry._replace(samples=[]))
        if (since := self._busy_since) and monotonic() - since > self._timeout_s:
            self._warn("hangs", f"has not answered for {monotonic() - since:.0f} s.")

    def end(self, ending: Ending) -> None:
        self._ending = ending
        self._queue.put(None)
        self._is_ending.set()

    def wait(self, deadline: float, entries: Sequence[Entry]) -> None:
        """`entries` are all that the tracker should have by now."""
        self._thread.join(max(deadline - monotonic(), 0))
        name, is_late = self._tracker.name, self._thread.is_alive()
        self.abandon()
        parts = ["has not ended within tracking.timeout_s"] if is_late else []
        if missing := sum(not self._ledger.has(entry) for entry in entries):
            parts.append(
                f"lacks {missing} of {len(entries)} lines of metrics.jsonl, which the same "
                "command sends again"
            )
        if parts:
            logger.warning("The tracker %s %s.", name, ", and ".join(parts))

    def abandon(self) -> None:
        self._is_abandoned = True
        self._is_ending.set()
        self._tracker.kill()

    def _serve(self) -> None:
        while not self._is_abandoned:
            is_last_try = self._is_ending.is_set()
            try:
                self._open()
                return self._deliver()
            except Exception as error:
                cause = hide(str(error))[:1000].rstrip(". \n")
                again = "" if is_last_try else f" It is tried again every {RETRY_S:.0f} s."
                self._warn(cause[:40], f"failed: {cause}.{again}")
            finally:
                self._tracker.kill()
            if is_last_try:
                return
            self._is_ending.wait(RETRY_S)

    def _open(self) -> None:
        with self._busy():
            opened = self._tracker.open(self._run, self._ledger.next_step)
        if self._is_abandoned:
            return
        if opened.existed is False:
            self._ledger.assume([])
        elif opened.existed and not self._ledger.exists:  # only the checkpoints were kept
            self._ledger.assume(self._earlier)
        self._ledger.write()
        if opened.place:
            logger.info("Tracking with %s in %s", self._tracker.name, hide(opened.place))

    def _deliver(self) -> None:
        while not self._is_abandoned:
            self._next = self._next or [self._queue.get()]
            if (entry := self._next[0]) is None:
                return self._tracker.close(self._ending)
            try:
                if not self._ledger.has(entry):
                    with self._busy():
                        self._tracker.log(entry)
                    if not self._is_abandoned:  # or else the folder may be another process's
                        self._ledger.add(entry)
            except CallFailed as error:
                self._warn(str(error).partition(":")[0], f"failed: {hide(str(error))}.")
            if self._next.pop() and entry.samples:
                self._tables.release()

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._busy_since = monotonic()
        try:
            yield
        finally:
            self._busy_since = None

    def _warn(self, kind: str, text: str) -> None:
        if not (self._is_abandoned or kind in self._said or len(self._said) >= _MOST_WARNINGS):
            self._said.add(kind)
            logger.warning("The tracker %s %s Training is not held up.", self._tracker.name, text)
