"""Checks what a row asks of the model: text or messages, with its tools and settings."""

import ast
import json
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from baton.data.calls import typed_calls, typed_schema
from baton.data.columns import MISSING, TEMPLATE, is_blank, lookup
from baton.data.layouts import whole_task
from baton.data.messages import read_message, refuse_media
from baton.data.rows import Notes, Row, check_limits
from baton.errors import DataError
from baton.records import Message

MAX_PROMPT_CHARS = 2_000_000

_MESSAGES_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message")


class Content(NamedTuple):
    origin: str
    prompt: str | list[Message]
    tools: list[dict[str, Any]] | None
    reply: str | None = None  # the assistant turn that was taken off a finished conversation
    system: str | None = None
    template_kwargs: Mapping[str, Any] = MappingProxyType({})
    read: frozenset[str] = frozenset()  # the folded keys of the columns that it came from


def read_whole(row: Row, key: str, value: Any, notes: Notes) -> Content:
    """Check `value`, which is the row's prompt from the column `key`, and keep all its turns."""
    origin, value = row.origin, value if key == TEMPLATE else unpack(row, key, value)
    refuse_media(row, row.columns)
    tools_key, tools = _tools(row)
    prompt: str | list[Message]
    if value is None or isinstance(value, str):
        prompt = value or ""
    elif isinstance(value, list | tuple):
        prompt = read_messages(row, value, tools, notes)
    else:
        raise DataError(
            f"{origin}: {key} holds a {type(value).__name__}, but a prompt is a string or a list "
            "of messages. Correct the row, or set data.prompt_key to another column."
        )
    _check_length(origin, key, prompt)
    read = {key.partition(".")[0], key, tools_key, "chat_template_kwargs", "enable_thinking"}
    # verl's layout has whole prompts, beside whatever columns they were made from.
    is_whole = not isinstance(prompt, str) and lookup(row, "reward_model") is not MISSING
    if key != TEMPLATE and not is_whole:
        prompt, more = whole_task(row, key, prompt)
        _check_length(origin, key, prompt)
        read |= more
    name, system = ("", None) if is_whole else _system(row, key, prompt)
    return Content(origin, prompt, tools, None, system, _settings(row), frozenset({*read, name}))


def read_messages(row: Row, given: Any, tools: Any, notes: Notes) -> list[Message]:
    return typed_calls([read_message(row, message, notes) for message in given], tools)


def unpack(row: Row, key: str, value: Any) -> Any:
    """A list that was kept as text or as an array, as a list. Any other value stays."""
    if isinstance(value, str) and (
        _MESSAGES_TEXT.match(value)
        or (key in ("messages", "conversations") and value.lstrip().startswith("["))
    ):
        return _parse(row.origin, key, value)
    return value.tolist() if hasattr(value, "tolist") else value  # as pandas gives list columns


def read_content(row: Row, key: str, value: Any, notes: Notes) -> Content:
    """The same as `read_whole`, as a prompt to sample from."""
    content = read_whole(row, key, value, notes)
    origin, messages = content.origin, content.prompt
    if isinstance(messages, str) or messages[-1]["role"] != "assistant":
        return content
    if key == "prompt":
        notes.add(
            origin,
            "the prompt ends in an assistant turn, which the model will continue. If that "
            "turn is the answer, rename the column to messages.",
        )
        return content
    # Left in, the turn would show the model its answer.
    notes.add(
        origin,
        "the final assistant turn is taken off the prompt, and is the answer if the row "
        "has none. To have the model continue that turn, rename the column to prompt.",
    )
    _check_length(origin, key, messages[:-1])
    return content._replace(prompt=messages[:-1], reply=messages[-1].get("content"))


def _texts(prompt: str | list[Message]) -> list[str]:
    return [prompt] if isinstance(prompt, str) else [m.get("content", "") for m in prompt]


def _check_length(origin: str, key: str, prompt: str | list[Message]) -> None:
    if not any(text.strip() for text in _texts(prompt)):
        raise DataError(f"{origin}: the prompt ({key}) is empty. Fill it in or remove the row.")
    if sum(map(len, _texts(prompt))) > MAX_PROMPT_CHARS:
        raise DataError(
            f"{origin}: the prompt has more than {MAX_PROMPT_CHARS:,} characters, which is the "
            "limit. Shorten it or remove the row."
        )


def _system(row: Row, key: str, prompt: str | list[Message]) -> tuple[str, str | None]:
    """The column's key, and its text unless the prompt begins with that already."""
    for name in _SYSTEM_KEYS:
        if name != key and isinstance(text := lookup(row, name), str) and text.strip():
            first = _texts(prompt)[0]
            is_shown = text.strip() in first if " " in text.strip() else text == first
            return name, None if is_shown else text
    return "", None


def _settings(row: Row) -> dict[str, Any]:
    """The row's variables for the chat template."""
    given = _decoded(row, "chat_template_kwargs") or {}
    if not isinstance(given, dict):
        raise DataError(
            f"{row.origin}: chat_template_kwargs is {given!r:.60}. Write it like "
            '{"enable_thinking": false}.'
        )
    thinking = lookup(row, "enable_thinking")
    settings = {"enable_thinking": None if is_blank(thinking) else thinking, **given}
    return {str(name): value for name, value in settings.items() if value is not None}


def _tools(row: Row) -> tuple[str, list[dict[str, Any]] | None]:
    if tools := _decoded(row, "tools"):
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise DataError(
                f"{row.origin}: tools must be a list of JSON schemas, but is {tools!r:.60}. "
                "Correct it, or rename the column if it is not meant for the chat template."
            )
        return "tools", typed_schema(tools)
    # OpenAI's older name, which rows of other kinds use for other things.
    functions = lookup(row, "functions")
    if not isinstance(functions, str) or re.match(r"\s*\[\s*\{", functions):
        functions = _decoded(row, "functions")
    if isinstance(functions, list) and functions and all(map(_is_schema, functions)):
        wrapped = [f if "function" in f else {"type": "function", "function": f} for f in functions]
        return "functions", typed_schema(wrapped)
    return "tools", None


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict) and ("name" in value or "function" in value)


def _decoded(row: Row, key: str) -> Any:
    """A column's list or mapping, however it is stored, or None."""
    if is_blank(value := lookup(row, key)):
        return None
    if isinstance(value, str):
        return _parse(row.origin, key, value)
    return value.tolist() if hasattr(value, "tolist") else value


def _parse(origin: str, key: str, text: str) -> Any:
    """Parse a value kept as text: JSON, or the Python notation that pandas writes into a CSV."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if len(text) > MAX_PROMPT_CHARS:  # Python's parser is too slow for a second try
                break
        else:
            check_limits(origin, value)
            return value
    raise DataError(
        f"{origin}: {key} should be JSON, but {text!r:.60} is not valid JSON. Correct or remove "
        "the row."
    )
