"""A save that goes on after the call which began it has returned."""

import atexit
import concurrent.futures.thread  # noqa: F401 (its exit hook must be older than ours)
import logging
import threading
from collections.abc import Callable
from threading import Event, Thread
from time import monotonic

logger = logging.getLogger(__name__)

_NAME = "baton-checkpoint"


def _join_all() -> None:
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join()


# Python shuts its thread pools before it waits for threads, and storage drivers need them.
threading._register_atexit(_join_all)  # type: ignore[attr-defined]


class Background:
    def __init__(self) -> None:
        self.seconds = 0.0  # that the latest work took
        self._thread: Thread | None = None
        self._abandoned = Event()
        self._error: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, work: Callable[[], None], abandoned: Event) -> None:
        """Python waits for the thread at exit. `work` gives up when `abandoned` is set."""
        self._abandoned = abandoned
        self._thread = Thread(target=self.run_here, args=(work,), name=_NAME)
        self._thread.start()

    def run_here(self, work: Callable[[], None]) -> None:
        """An error waits for `wait` here too, as it does on the ranks that use a thread."""
        start = monotonic()
        try:
            work()
        except Exception as error:
            self._error = error
            atexit.register(self._complain)
        self.seconds = monotonic() - start

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self._thread, error, self._error = None, self._error, None
        if error is not None:
            atexit.unregister(self._complain)
            raise error

    def abandon(self) -> None:
        self._abandoned.set()
        try:
            self.wait()
        except Exception:
            logger.debug("An abandoned save has ended.", exc_info=True)

    def _complain(self) -> None:
        logger.error("The last checkpoint was not saved. %s", self._error)
