"""Checks what a row asks of the model: text or messages, with its tools and settings."""

import ast
import json
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from baton.data.calls import typed_calls, typed_schema
from baton.data.columns import TEMPLATE, Columns, folded, is_blank
from baton.data.layouts import Cells, whole_task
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
    is_joined: bool = False  # whether `prompt` has more than its own column


def read_whole(row: Row, columns: Columns, key: str, value: Any, notes: Notes) -> Content:
    """Check `value`, which is the row's prompt from the column `key`, and keep all its turns."""
    origin, value, cells = row.origin, unpack(row, key, value), folded(row)
    refuse_media(row, row.columns)
    tools_key, tools = _tools(origin, cells)
    prompt: str | list[Message]
    if value is None or isinstance(value, str):
        prompt = value or ""
    elif isinstance(value, list | tuple):
        prompt = read_messages(row, value, tools, notes)
    else:
        raise DataError(
            f"{origin}: {key} holds a {type(value).__name__}, but a prompt is a string or a list "
            "of messages. Correct the row, or set data.prompt_key or data.prompt_template."
        )
    _check_length(origin, key, prompt)
    read = {key.partition(".")[0], key, tools_key, "chat_template_kwargs", "enable_thinking"}
    # verl's layout has whole prompts, beside whatever columns they were made from.
    is_whole, whole = not isinstance(prompt, str) and "reward_model" in cells, prompt
    if key != TEMPLATE and not is_whole:
        whole, more = whole_task(row, key, prompt, columns.own_answer_key)
        _check_length(origin, key, whole)
        read |= more
    taken = {key, columns.own_answer_key, *(columns.template.columns if columns.template else ())}
    name, system = ("", None) if is_whole else _system(cells, taken, whole)
    return Content(
        origin=origin,
        prompt=whole,
        tools=tools,
        system=system,
        template_kwargs=_settings(origin, cells),
        read=frozenset({*read, name}),
        is_joined=whole != prompt,
    )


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


def read_content(row: Row, columns: Columns, notes: Notes) -> Content:
    """The same as `read_whole`, as a prompt to sample from."""
    key, value = columns.prompt(row)
    content = read_whole(row, columns, key, value, notes)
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


def _system(cells: Cells, taken: set[str], prompt: str | list[Message]) -> tuple[str, str | None]:
    """The column's key, and its text unless the prompt begins with that already."""
    for name in _SYSTEM_KEYS:
        if name not in taken and isinstance(text := cells.get(name), str) and text.strip():
            first = _texts(prompt)[0]
            is_shown = text.strip() in first if " " in text.strip() else text == first
            return name, None if is_shown else text
    return "", None


def _settings(origin: str, cells: Cells) -> dict[str, Any]:
    """The row's variables for the chat template."""
    given = _decoded(origin, cells, "chat_template_kwargs") or {}
    if not isinstance(given, dict):
        raise DataError(
            f"{origin}: chat_template_kwargs is {given!r:.60}. Write it like "
            '{"enable_thinking": false}.'
        )
    thinking = cells.get("enable_thinking")
    settings = {"enable_thinking": None if is_blank(thinking) else thinking, **given}
    return {str(name): value for name, value in settings.items() if value is not None}


def _tools(origin: str, cells: Cells) -> tuple[str, list[dict[str, Any]] | None]:
    if tools := _decoded(origin, cells, "tools"):
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise DataError(
                f"{origin}: tools must be a list of JSON schemas, but is {tools!r:.60}. "
                "Correct it, or rename the column if it is not meant for the chat template."
            )
        return "tools", typed_schema(tools)
    # OpenAI's older name, which rows of other kinds use for other things.
    functions = cells.get(key := "functions" if "functions" in cells else "function")
    if not isinstance(functions, str) or re.match(r"\s*\[\s*\{", functions):
        functions = _decoded(origin, cells, key)
    if isinstance(functions, list) and functions and all(map(_is_schema, functions)):
        wrapped = [f if "function" in f else {"type": "function", "function": f} for f in functions]
        return key, typed_schema(wrapped)
    return "tools", None


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict) and ("name" in value or "function" in value)


def _decoded(origin: str, cells: Cells, key: str) -> Any:
    """A column's list or mapping, however it is stored, or None."""
    value: Any = cells.get(key)
    if is_blank(value):
        return None
    if isinstance(value, str):
        return _parse(origin, key, value)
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
