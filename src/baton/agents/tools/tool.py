"""What every kind of tool looks like to a session."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from typing import Any

from baton.errors import AgentError
from baton.records import Prompt

Schema = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}
Arguments = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Result:
    text: str
    reward: float | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)


Run = Callable[[str, Arguments], Awaitable[Result]]  # takes the tool's name


class Source:
    """Some tools that live and end together: a function, a class, a server."""

    origin: str  # what messages call it
    schemas: list[Schema]
    columns: tuple[str, ...] = ()  # those of a row that it takes

    def check(self, prompt: Prompt) -> None:
        """Raise DataError if the row lacks something that these tools need."""

    def open(self, prompt: Prompt) -> AbstractAsyncContextManager[Run]:
        """Make the tools ready for one episode."""
        raise NotImplementedError


class Failure(Exception):
    """A call went wrong in a way that the model is told of."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind  # the count that it adds to


def timed_out(timeout_s: float) -> Failure:
    return Failure("timeouts", f"the tool gave no result within {timeout_s:g} s.")


def failed_start(failure: Failure, origin: str, prompt: Prompt) -> Exception:
    """The model has no part in starting a tool, so that failure is never an observation."""
    if failure.kind == "timeouts":
        return ConnectionError(f"as it started, {failure}")
    return AgentError(f"{origin} could not start for {prompt.origin}: {failure}")


def name_of(schema: Schema) -> str:
    return schema["function"]["name"]


def extra_info(columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """verl's column of that name. A CSV file holds it as JSON text."""
    info = columns.get("extra_info")
    if isinstance(info, str):
        with suppress(ValueError):
            info = json.loads(info)
    return info if isinstance(info, Mapping) else {}
