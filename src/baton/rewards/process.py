"""One worker process, as its parent sees it: start it, talk to it, and end it."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

IN_WORKER = "BATON_REWARD_WORKER"  # set in a worker's environment
_POLL_S = 0.2


class WorkerLost(Exception):
    """The process ended. The message says how."""


class Worker:
    def __init__(self, folder: Path) -> None:
        self._channel, theirs = Pipe()
        self._number = 0  # of the latest request
        lifeline, self._lifeline = Pipe(duplex=False)
        with theirs, lifeline:
            fds = (theirs.fileno(), lifeline.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", Path(__file__).with_name("worker.py"), *map(str, fds)],
                cwd=folder,
                env=os.environ | {IN_WORKER: "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                # Ctrl-C then reaches the parent alone, and one signal ends the worker's children.
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Any) -> None:
        self._number += 1
        try:
            self._channel.send((self._number, message))
        except OSError:
            raise self._lost() from None

    def receive(self, timeout_s: float) -> tuple[str, Any]:
        """The next message about the latest request."""
        deadline = time.monotonic() + timeout_s
        try:
            while True:
                # In slices: a forked child keeps the pipe open after the worker has died.
                while not self._channel.poll(min(_POLL_S, max(deadline - time.monotonic(), 0))):
                    lost, late = not self.is_alive, time.monotonic() >= deadline
                    if (lost or late) and not self._channel.poll():
                        raise self._lost() if lost else TimeoutError
                number, kind, value = self._channel.recv()
                if number == self._number:
                    return kind, value
        except (EOFError, ConnectionError):
            raise self._lost() from None

    def kill(self) -> None:
        """Kill the process and all that it started. Any thread may call this."""
        strays = []  # children that left the process group
        if self.is_alive:
            with suppress(psutil.Error):
                strays = psutil.Process(self._process.pid).children(recursive=True)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for stray in strays:
            with suppress(psutil.Error):
                stray.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._channel.close()
        self._lifeline.close()

    def _lost(self) -> WorkerLost:
        try:
            status = self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            return WorkerLost("closed its connection")
        if status >= 0:
            return WorkerLost(f"exited with status {status}")
        return WorkerLost(f"was ended by signal {-status} ({signal.strsignal(-status)})")
