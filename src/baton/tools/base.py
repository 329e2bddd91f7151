"""What every kind of tool looks like to a session."""

import json
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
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


# JOINED What a row offers to the parameters of an agent or of a tool's class.


def offered_by(prompt: Prompt) -> dict[str, Any]:
    answer = {} if prompt.answer is None else {"answer": prompt.answer}
    return {**prompt.columns, "prompt": prompt.content, **answer}


def column_for(parameter: str, offered: Collection[str]) -> str | None:
    """That of its name, or else of its name in another case."""
    if parameter in offered:
        return parameter
    return {name.casefold(): name for name in offered}.get(parameter.casefold())


# JOINED Write a JSON schema in the plain way that chat templates read.


def tool_schema(name: str, description: str | None, parameters: dict[str, Any]) -> Schema:
    """Many templates print `properties` and `required` alone, so nothing may refer elsewhere."""
    parameters = json.loads(json.dumps(parameters))
    definitions = parameters.get("$defs") or parameters.get("definitions") or {}
    properties = {
        key: _simplified(value, definitions, ())
        for key, value in (parameters.get("properties") or {}).items()
    }
    shown = {"type": "object", "properties": properties, "required": parameters.get("required", [])}
    function = {"name": name, "description": description or "", "parameters": shown}
    return {"type": "function", "function": function}


def _simplified(schema: Any, definitions: dict[str, Any], inside: tuple[str, ...]) -> Any:
    """Write `schema` as chat templates read it: `type` first, and no references or titles."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if reference := schema.pop("$ref", None):
        key = reference.rpartition("/")[2]
        if reference in inside or key not in definitions:  # a type that contains itself
            return {"type": "object"}
        schema = definitions[key] | schema
        inside = (*inside, reference)
    simplify = partial(_simplified, definitions=definitions, inside=inside)
    for key, value in schema.items():
        if key == "properties":
            schema[key] = {name: simplify(item) for name, item in value.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            schema[key] = [simplify(item) for item in value]
        elif key in ("items", "additionalProperties", "propertyNames"):
            schema[key] = simplify(value)
    if choices := schema.pop("anyOf", None):
        if {"type": "null"} in choices:
            choices.remove({"type": "null"})
            schema["nullable"] = True
        if len(choices) == 1:
            schema = choices[0] | schema
        elif all(list(choice) == ["type"] for choice in choices):
            schema["type"] = [choice["type"] for choice in choices]
        else:
            schema["anyOf"] = choices
    for noise, value in (("default", None), ("additionalProperties", True)):
        if schema.get(noise) is value:
            schema.pop(noise, None)
    schema.pop("title", None)
    schema.pop("discriminator", None)
    return dict(sorted(schema.items(), key=lambda item: item[0] != "type"))
