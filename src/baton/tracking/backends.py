"""The two kinds of tracker: a built-in client in a process of its own, and a user's function."""

import asyncio
import importlib
import inspect
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Literal, NamedTuple, Protocol

from baton.errors import ConfigError, suggestion
from baton.records import Metrics
from baton.support.plugins import Parameters
from baton.support.process import Child, ChildLost, Parent

Ending = Literal["finished", "failed", "stopped"]
SampleRow = dict[str, Any]  # of the table of responses

_ORPHAN_S = 20.0  # to close the tracked run after the driver was killed
OFFERED = ("step", "metrics", "samples", "config", "run_id")
# A user who wants one of these sets it to false.
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    # wandb's system monitor sees the driver's node alone, and may ask a cloud's metadata service.
    "WANDB_X_DISABLE_STATS": "true",
}


class RunInfo(NamedTuple):
    """The run that a tracker follows."""

    id: str  # stays the same across a resume
    folder: str
    project: str | None
    name: str | None
    config: dict[str, Any]  # without secrets


class LogEntry(NamedTuple):
    """What a tracker gets of one step."""

    step: int
    metrics: Metrics
    samples: list[SampleRow]


class Opened(NamedTuple):
    """A tracker's answer to `open`."""

    place: str | None  # where a person finds the tracked run
    existed: bool | None  # None where the tracker cannot tell


class Tracker(Protocol):
    """An experiment tracker. The module of each built-in one has a `Client` of this form."""

    def open(self, run: RunInfo, next_step: int) -> Opened:
        """Start or continue the tracked run. If it can, it drops steps from `next_step` on."""

    def log(self, entry: LogEntry) -> None: ...

    def close(self, ending: Ending) -> None: ...


class CallFailed(Exception):
    """A user's function has raised for one step. The next may do better."""


class FunctionTracker:
    """A user's callable as a tracker. It runs in the driver, so a closure sees its variables."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name = getattr(function, "__name__", type(function).__name__).strip("<>")
        self._wanted = self._arguments()

    def open(self, run: RunInfo, next_step: int) -> Opened:
        self._run = run
        return Opened(place=None, existed=None)

    def log(self, entry: LogEntry) -> None:
        offer = entry._asdict() | {"config": self._run.config, "run_id": self._run.id}
        try:
            result = self._function(**{name: deepcopy(offer[name]) for name in self._wanted})
            if inspect.iscoroutine(result):
                asyncio.run(result)
        except BaseException as error:  # sys.exit too
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise CallFailed(
                f"{type(error).__name__}: {error} (step {entry.step}; {frame.filename}, line "
                f"{frame.lineno})"
            ) from None

    def close(self, ending: Ending) -> None:
        """A function has nothing to close."""

    def kill(self) -> None:
        """A thread cannot be ended, so a call that hangs is left behind."""

    def _arguments(self) -> list[str]:
        fix = f"Name any of {', '.join(OFFERED)}, as in `def track(step, metrics)`."
        try:
            parameters = Parameters.of(self._function)
        except ValueError:
            parameters = Parameters.of(lambda: None)
        wanted = list(parameters.bind(dict.fromkeys(OFFERED)))
        if name := parameters.missing(wanted):
            raise ConfigError(
                f"tracking.backends has {self.name}, whose argument {name} baton cannot give by "
                f"name.{suggestion(name, set(OFFERED) - {name})} {fix}"
            )
        if not wanted:
            raise ConfigError(f"tracking.backends has {self.name}, which asks for nothing. {fix}")
        return wanted


class HostError(Exception):
    """The client raised, or its process has gone."""


class HostedTracker:
    """A built-in tracker, in a process of its own.

    The clients take seconds to import, set exit hooks that wait for a server, and print. There they
    can do none of that to the driver, and can be killed.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._child: Child | None = None
        self._killing = threading.Lock()

    def open(self, run: RunInfo, next_step: int) -> Opened:
        env = _QUIET | os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        env.pop("WANDB_SERVICE", None)  # that of a wandb run of the user's own
        self._child = Child(
            ["-c", f"from {__name__} import serve; serve({self.name!r})"],
            grace_s=_ORPHAN_S,
            env=env,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # a client's own messages may quote its credentials
        )
        return Opened(*self._call("open", run, next_step))

    def log(self, entry: LogEntry) -> None:
        self._call("log", entry)

    def close(self, ending: Ending) -> None:
        self._call("close", ending)

    def kill(self) -> None:
        """End the process. Any thread may call this."""
        with self._killing:
            child, self._child = self._child, None
            if child:
                child.close()

    def _call(self, *request: Any) -> Any:
        if (child := self._child) is None:
            raise HostError("its process was ended")
        try:
            value, error = child.call(request)
        except ChildLost as lost:
            raise HostError(f"its process {lost}") from None
        if error:
            raise HostError(error)
        return value


def serve(name: str) -> None:
    """The program of a `HostedTracker`. It answers each call with `(value, error)`."""
    parent, client = Parent(), None
    for method, *arguments in parent:
        try:
            client = client or importlib.import_module(f"baton.tracking.{name}").Client()
            parent.send((getattr(client, method)(*arguments), None))
        except Exception as error:
            parent.send((None, f"{type(error).__name__}: {error}"))
        if method == "close":
            return
    if client:  # the driver has been killed
        client.close("stopped")
