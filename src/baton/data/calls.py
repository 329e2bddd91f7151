"""Gives the tool calls in a row's messages the form that they were written in."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import product
from typing import Any

from baton.errors import DataError
from baton.records import Message

Schema = dict[str, Any]

_NAME, _KEY = "qznameqz", "qzkeyqz"  # survive any trimming


def calls_of(message: Message) -> list[dict[str, Any]]:
    calls = message.get("tool_calls")
    calls = [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
    return [_function(call) for call in calls]


def check_shown(origin: str, messages: list[Message], text: str) -> None:
    for call in (call for message in messages for call in calls_of(message)):
        if str(call.get("name", "")) not in text:
            raise DataError(
                f"{origin}: an assistant turn calls {call['name']}, but the chat template "
                "leaves tool calls out. Set data.chat_template to one that prints them."
            )


def readable_calls(chat: list[Message], render: Callable[[list[Message]], str]) -> list[Message]:
    """`chat` with its calls in the first spelling that `render`, a chat template, prints well.

    Arguments may be a mapping or JSON text, and the content beside them empty or null.
    """
    if not any(map(calls_of, chat)):
        return chat
    printed = []
    for parse, blank in product((True, False), ("", None)):
        probe = deepcopy(chat)
        for call in (call for message in probe for call in calls_of(message)):
            call |= {"name": _NAME, "arguments": {_KEY: "1"}}  # the real name is in a schema too
        with suppress(DataError):  # if all fail, the first fails again for the caller
            if _NAME in (text := render([_spelt(message, parse, blank) for message in probe])):
                # As Python's notation, or as JSON that is encoded twice.
                is_garbled = f"{{'{_KEY}'" in text or f'\\"{_KEY}' in text
                printed.append((is_garbled or _KEY not in text, parse, blank))
                if not printed[-1][0]:
                    break
    _, parse, blank = min(printed, key=lambda each: each[0], default=(True, True, ""))
    return [_spelt(message, parse, blank) for message in chat]


def typed_calls(chat: list[Message], tools: list[Schema] | None) -> list[Message]:
    """Whole numbers as integers where a tool's schema asks for those.

    Parquet has one type for a name in all rows, so 3 becomes 3.0 beside another row's 2.5.
    """
    if not (tools and any(map(calls_of, chat))):
        return chat
    schemas = {str(each.get("name")): each.get("parameters") for each in map(_function, tools)}
    chat = deepcopy(chat)
    for call in (call for message in chat for call in calls_of(message) if "arguments" in call):
        schema = schemas.get(str(call.get("name")))
        call["arguments"] = _typed(call["arguments"], schema, schema)
    return chat


def typed_schema(schema: Any) -> Any:
    """The same for the numbers in a schema itself, such as an integer's default."""
    if isinstance(schema, list):
        return list(map(typed_schema, schema))
    if not isinstance(schema, dict):
        return schema
    if _types(schema) & {"integer", "number"} == {"integer"}:
        whole = {"type": "integer", "items": {"type": "integer"}}
        return {key: _typed(value, whole, whole) for key, value in schema.items()}
    return {key: typed_schema(value) for key, value in schema.items()}


def _typed(value: Any, schema: Any, root: Any) -> Any:
    if not isinstance(schema, Mapping):
        return value
    forms = _forms(schema, root)
    if isinstance(value, float) and value.is_integer():
        kinds = {kind for form in forms for kind in _types(form)}
        return int(value) if kinds & {"integer", "int"} and "number" not in kinds else value
    for form in forms:
        if isinstance(value, dict) and isinstance(known := form.get("properties", {}), Mapping):
            other = form.get("additionalProperties")
            value = {k: _typed(each, known.get(k, other), root) for k, each in value.items()}
        elif isinstance(value, list):
            value = [_typed(each, form.get("items"), root) for each in value]
    return value


def _forms(schema: Mapping[str, Any], root: Any) -> list[Mapping[str, Any]]:
    """A schema with its alternatives, and those that they refer to."""
    lists = [schema.get(key) for key in ("anyOf", "oneOf", "allOf")]
    forms = [schema, *(form for each in lists if isinstance(each, list) for form in each)]
    for form in list(forms):
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            _, section, name = form["$ref"].split("/")
            forms.append(root[section][name])
    return [form for form in forms if isinstance(form, Mapping)]


def _types(schema: Mapping[str, Any]) -> set[str]:
    kind = schema.get("type")
    return set(map(str, kind)) if isinstance(kind, list) else {str(kind)}


def _function(holder: dict[str, Any]) -> dict[str, Any]:
    return holder["function"] if isinstance(holder.get("function"), dict) else holder


def _spelt(message: Message, parse: bool, blank: str | None) -> Message:
    if not calls_of(message):
        return message
    message = deepcopy(message) | {"content": message.get("content") or blank}
    for call in calls_of(message):
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            if parse != isinstance(call["arguments"], dict):
                convert: Callable[[Any], Any] = (
                    json.loads if parse else partial(json.dumps, ensure_ascii=False)
                )
                call["arguments"] = convert(call["arguments"] or ("{}" if parse else {}))
    return message
