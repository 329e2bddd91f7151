"""A built-in tracker, in a process of its own.

The clients take seconds to import, set exit hooks that wait for a server, and print. There they
can do none of that to the driver, and can be killed.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from baton.tracking.trackers.interface import Ending, Entry, Opened, RunInfo

# A user who wants one of these sets it to false.
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    # wandb's system monitor sees the driver's node alone, and may ask a cloud's metadata service.
    "WANDB_X_DISABLE_STATS": "true",
}


class HostError(Exception):
    """The client raised, or its process has gone."""


class HostedTracker:
    def __init__(self, name: str) -> None:
        self.name = name
        self._process: subprocess.Popen[bytes] | None = None
        self._killing = threading.Lock()
        self._number = 0  # of the latest request

    def open(self, run: RunInfo, next_step: int) -> Opened:
        env = _QUIET | os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        env.pop("WANDB_SERVICE", None)  # that of a wandb run of the user's own
        self._process = subprocess.Popen(
            [sys.executable, "-Pm", f"{__package__}.host", self.name, str(os.getpid())],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a client's own messages may quote its credentials
            start_new_session=True,  # Ctrl-C is the driver's to handle
        )
        return Opened(*self._ask("open", run, next_step))

    def log(self, entry: Entry) -> None:
        self._ask("log", entry)

    def close(self, ending: Ending) -> None:
        self._ask("close", ending)

    def kill(self) -> None:
        """Any thread may call this. wandb's own helper ends once its parent has gone."""
        with self._killing:
            process, self._process = self._process, None
        if process is None:
            return
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        with suppress(OSError, subprocess.TimeoutExpired):
            process.wait(timeout=1)
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                pipe.raw.close()  # type: ignore[attr-defined]

    def _ask(self, *request: Any) -> Any:
        if (process := self._process) is None:
            raise HostError("its process was ended")
        assert process.stdin and process.stdout
        self._number, answered = self._number + 1, None
        with suppress(BrokenPipeError):
            line = json.dumps([self._number, *request], default=float).encode()
            process.stdin.write(line + b"\n")
            process.stdin.flush()
        while answered != self._number:
            if not (line := process.stdout.readline()):
                raise HostError(f"its process ended with status {process.wait()}")
            answered, error, reply = json.loads(line)
        if error:
            raise HostError(error)
        return reply
