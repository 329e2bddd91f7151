"""Child processes that answer requests, and do not outlive their parent.

They are started as programs, since multiprocessing would either fork torch's threads or run the
user's script again. Messages are pickled, and each bears the number of the request it belongs to.
"""

import itertools
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from typing import Any

from baton.support.reaper import Reaper, kill_session

_POLL_S = 0.2
_EXIT_S = 5.0  # for a child that has closed its connection to exit
_starting = threading.Lock()


class ChildLost(Exception):
    """The process has ended. The message says how, as in "exited with status 1"."""


class Child:
    """A Python program in a session of its own, which answers through a `Parent`.

    `program` is what follows `python -Pu`, and `options` go to `subprocess.Popen`. If this process
    dies, the child has `grace_s` to end, and is then killed with all that it has started.
    """

    def __init__(self, program: Sequence[Any], *, grace_s: float = 0.0, **options: Any) -> None:
        with _starting:
            self._reaper = _reaper_of(os.getpid())
        self._channel, theirs = Pipe()
        self._numbers, self._latest = itertools.count(), -1
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", *program, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C then reaches the parent alone
                **options,
            )
        self.pid = self._process.pid
        self._reaper.watch(self.pid, grace_s)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Any) -> int:
        """Send a request, and return its number. A lost child shows when its answer is read."""
        number = self._latest = next(self._numbers)
        with suppress(OSError):
            self._channel.send((number, message))
        return number

    def receive(self, timeout_s: float = math.inf) -> Any:
        """The next message about the latest request. Raises TimeoutError or ChildLost."""
        return next(message for n, message in self.messages(timeout_s) if n == self._latest)

    def call(self, message: Any, timeout_s: float = math.inf) -> Any:
        self.send(message)
        return self.receive(timeout_s)

    def messages(self, timeout_s: float = math.inf) -> Iterator[tuple[int, Any]]:
        """All messages with their requests' numbers, until TimeoutError or ChildLost."""
        deadline = time.monotonic() + timeout_s
        while True:
            try:
                # In slices: a fork of the child keeps the pipe open after the child has died.
                while not self._channel.poll(min(_POLL_S, max(deadline - time.monotonic(), 0))):
                    lost, late = not self.is_alive, time.monotonic() >= deadline
                    if (lost or late) and not self._channel.poll():
                        raise EOFError if lost else TimeoutError
                yield self._channel.recv()
            except TimeoutError:
                raise
            except (EOFError, OSError):
                raise ChildLost(self._ending()) from None

    def kill(self) -> None:
        """Kill the process and all that it has started. Any thread may call this."""
        if not self._channel.closed:  # or else its pid may have been reused
            kill_session(self.pid)

    def close(self) -> None:
        """Kill it, and free its pid and its pipe."""
        self.kill()
        self._reaper.forget(self.pid)
        with suppress(subprocess.TimeoutExpired):  # one that hangs in the kernel is left behind
            self._process.wait(1)
        self._channel.close()

    def _ending(self) -> str:
        try:
            status = self._process.wait(_EXIT_S)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if status >= 0:
            return f"exited with status {status}"
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"


@cache
def _reaper_of(pid: int) -> Reaper:
    """One reaper for all children of a process. A fork of the process needs its own."""
    return Reaper()


class Parent:
    """The other end of a `Child`, in the child's program. Iterating over it gives the requests.

    It ends when the parent has gone. A fork of the child that comes to use it is ended.
    """

    def __init__(self) -> None:
        descriptor = int(sys.argv.pop())
        os.set_inheritable(descriptor, False)
        self._channel, self._pid = Connection(descriptor), os.getpid()
        self.number = -1  # of the latest request

    def __iter__(self) -> "Parent":
        return self

    def __next__(self) -> Any:
        exit_if_forked(self._pid)
        try:
            self.number, request = self._channel.recv()
        except (EOFError, OSError):
            raise StopIteration from None
        return request

    def send(self, message: Any, number: int | None = None) -> None:
        """Send a message about request `number`, or else the latest, if the parent still lives."""
        exit_if_forked(self._pid)
        with suppress(ConnectionError):
            self._channel.send((self.number if number is None else number, message))


def exit_if_forked(pid: int, error: BaseException | None = None) -> None:
    """End this process unless it is `pid`, with the status that Python would give for `error`.

    Code that forks and does not end its child returns twice, and both copies hold the pipes.
    """
    if os.getpid() == pid:
        return
    code = error.code if isinstance(error, SystemExit) else error
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))
