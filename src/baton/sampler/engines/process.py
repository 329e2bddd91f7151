"""An engine's host process, as its parent sees it.

Engines start process groups, fork, set signal handlers and change the environment. In a process
of their own, none of that reaches a trainer, and spawning does not import the user's script.
"""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from baton.device.compiler import close_torch_cache
from baton.errors import EngineLostError
from baton.sampler.engines.environment import environment
from baton.sampler.engines.host import LOG
from baton.sampler.engines.janitor import GRACE_S, end_session

_CALL_TIMEOUT_S = 600.0
_TAIL_BYTES = 3000


class HostProcess:
    """Its calls may come from any event loop, one thread at a time."""

    def __init__(self, name: str, devices: Sequence[str]) -> None:
        self._name = name
        path = os.environ.get(LOG)
        self._log = Path(path).open("a+b") if path else tempfile.TemporaryFile()  # noqa: SIM115
        close_torch_cache()
        self._channel, theirs = Pipe()
        with theirs:
            program = ["-Pum", "baton.sampler.engines.host", str(theirs.fileno()), str(os.getpid())]
            self._process = subprocess.Popen(
                [sys.executable, *program],
                env=environment(name, devices),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                # Ctrl-C then reaches the parent alone, and the session names all that it started.
                start_new_session=True,
                umask=0o077,  # for its sockets, locks and caches of kernels
            )
        self._numbers = itertools.count()
        self._answers: dict[int, Future[Any]] = {}
        self._end: str | None = None  # why it answers no more
        self._lock = threading.Lock()
        self._reader = threading.Thread(target=self._read, name=f"{name} answers", daemon=True)
        self._reader.start()

    def send(self, method: str, *args: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._lock:
            if self._end:
                raise EngineLostError(self._end)
            self._answers[number := next(self._numbers)] = answer
        with suppress(OSError):  # the reader reports a lost process
            self._channel.send((number, method, args))
        return answer

    async def call(self, method: str, *args: Any, timeout_s: float | None = _CALL_TIMEOUT_S) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                return await asyncio.wrap_future(self.send(method, *args))
        except TimeoutError:
            message = f"{self._name} did not answer {method} within {timeout_s:g} s.{self._tail()}"
            self.close()
            raise EngineLostError(message) from None

    def close(self) -> None:
        with suppress(EngineLostError):
            self.send("close")
        self._end = self._end or f"The {self._name} engine has been closed."
        self._reader.join(GRACE_S)
        if self._reader.is_alive():
            self._process.kill()
            self._reader.join()
        self._channel.close()
        self._log.close()

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            # In slices: a forked child keeps the pipe open after the host has died.
            while (ready := self._channel.poll(0.2)) or self._process.poll() is None:
                if ready:
                    number, value, error = self._channel.recv()
                    if answer := self._answers.pop(number, None):
                        _settle(answer, value, error)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_S)
        end_session(self._process.pid)
        status = self._process.wait()
        how = f"status {status}" if status >= 0 else f"{signal.Signals(-status).name}"
        with self._lock:
            self._end = self._end or f"The process of {self._name} ended with {how}.{self._tail()}"
        for answer in self._answers.values():
            _settle(answer, None, EngineLostError(self._end))

    def _tail(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _TAIL_BYTES, max(size - _TAIL_BYTES, 0))
        return f" Set {LOG} to a file for all its output. It ends:\n{tail.decode(errors='replace')}"


def _settle(answer: Future[Any], value: Any, error: Exception | None) -> None:
    with suppress(InvalidStateError):  # its caller was cancelled
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(value)
