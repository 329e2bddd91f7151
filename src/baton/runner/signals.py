"""Turn SIGTERM and Ctrl-C into a request to save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from baton.loops.stop import Stop


class Signals:
    def __init__(self) -> None:
        self.stop = Stop()
        self._first: int | None = None
        self._is_deferring = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Outside `deferred`, either signal ends the run at once, with its clean-up."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (None, signal.SIG_IGN):
                        stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False

    def ending(self) -> BaseException:
        """What the signal would have done: a shell sees the status 130 or 143."""
        if self._first == signal.SIGTERM:
            return SystemExit(128 + signal.SIGTERM)
        return KeyboardInterrupt()

    def _handle(self, number: int, _: object) -> None:
        if self._first is not None:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return  # schedulers repeat SIGTERM
        self._first = number
        if not self._is_deferring:
            raise self.ending()
        self.stop.ask()
        with suppress(OSError):  # not print, which the signal may have interrupted
            os.write(2, b"Saving and stopping. Ctrl-C now exits at once, without saving.\n")
