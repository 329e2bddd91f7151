"""A user's callable as a tracker."""

import asyncio
import inspect
import traceback
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from baton.errors import ConfigError, suggestion
from baton.tracking.trackers.interface import Ending, Entry, Opened, RunInfo

OFFERED = ("step", "metrics", "samples", "config", "run_id")


class CallFailed(Exception):
    """For one step. The next may do better."""


class FunctionTracker:
    """It runs in the driver, so a closure sees its own variables."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name = getattr(function, "__name__", type(function).__name__).strip("<>")
        self._wanted = self._arguments()

    def open(self, run: RunInfo, next_step: int) -> Opened:
        self._run = run
        return Opened(place=None, existed=None)

    def log(self, entry: Entry) -> None:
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
            parameters = inspect.signature(self._function).parameters.values()
        except ValueError:
            parameters = {}.values()
        wanted: list[str] = []
        for each in parameters:
            if each.kind is each.VAR_KEYWORD:
                return list(OFFERED)
            if each.name in OFFERED and each.kind is not each.POSITIONAL_ONLY:
                wanted.append(each.name)
            elif each.default is each.empty and each.kind is not each.VAR_POSITIONAL:
                raise ConfigError(
                    f"tracking.backends has {self.name}, whose argument {each.name} baton cannot "
                    f"give by name.{suggestion(each.name, set(OFFERED) - {each.name})} {fix}"
                )
        if not wanted:
            raise ConfigError(f"tracking.backends has {self.name}, which asks for nothing. {fix}")
        return wanted
