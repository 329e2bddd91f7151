"""Checks what a row asks of the model: text, or messages and tools."""

import ast
import json
import re
from typing import Any, NamedTuple

from baton.data.columns import MISSING, fold, lookup
from baton.data.rows import Notes, Row, check_limits
from baton.errors import DataError
from baton.records import Message

MAX_PROMPT_CHARS = 2_000_000

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGES_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "audios"}
_MEDIA_LINK = re.compile(
    r"^(data:|https?:|\[[^\]])|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|mov|avi|webm|wav|flac|ogg)$",
    re.IGNORECASE,
)


class Content(NamedTuple):
    origin: str
    prompt: str | list[Message]
    tools: list[dict[str, Any]] | None
    reply: str | None = None  # the assistant turn that was taken off a finished conversation


def read_whole(row: Row, key: str, value: Any, notes: Notes) -> Content:
    """Check `value`, which is the row's prompt from the column `key`, and keep all its turns."""
    origin, value = row.origin, unpack(row, key, value)
    _refuse_media(row, row.columns)
    tools = _tools(row)
    if value is None or isinstance(value, str):
        _check_length(origin, key, [value or ""])
        return Content(origin, value or "", tools)
    if not isinstance(value, list | tuple):
        raise DataError(
            f"{origin}: {key} holds a {type(value).__name__}, but a prompt is a string or a list "
            "of messages. Correct the row, or set data.prompt_key to another column."
        )
    messages = [read_message(row, message, notes) for message in value]
    _check_length(origin, key, [message.get("content", "") for message in messages])
    return Content(origin, messages, tools)


def unpack(row: Row, key: str, value: Any) -> Any:
    """A list that was kept as text or as an array, as a list. Any other value stays."""
    if isinstance(value, str) and (
        _MESSAGES_TEXT.match(value) or (key == "messages" and value.lstrip().startswith("["))
    ):
        return _parse(row.origin, key, value)
    return value.tolist() if hasattr(value, "tolist") else value  # as pandas gives list columns


def read_content(row: Row, key: str, value: Any, notes: Notes) -> Content:
    """The same as `read_whole`, as a prompt to sample from."""
    origin, messages, tools, reply = read_whole(row, key, value, notes)
    if not isinstance(messages, str) and messages[-1]["role"] == "assistant":
        if key == "prompt":
            notes.add(
                origin,
                "the prompt ends in an assistant turn, which the model will continue. If that "
                "turn is the answer, rename the column to messages.",
            )
        else:
            # Left in, the turn would show the model its answer.
            reply = messages.pop().get("content")
            notes.add(
                origin,
                "the final assistant turn is taken off the prompt, and is the answer if the row "
                "has none. To have the model continue that turn, rename the column to prompt.",
            )
            _check_length(origin, key, [message.get("content", "") for message in messages])
    return Content(origin, messages, tools, reply)


def _check_length(origin: str, key: str, texts: list[str]) -> None:
    if not any(text.strip() for text in texts):
        raise DataError(f"{origin}: the prompt ({key}) is empty. Fill it in or remove the row.")
    if sum(map(len, texts)) > MAX_PROMPT_CHARS:
        raise DataError(
            f"{origin}: the prompt has more than {MAX_PROMPT_CHARS:,} characters, which is the "
            "limit. Shorten it or remove the row."
        )


def read_message(row: Row, message: Any, notes: Notes) -> Message:
    if isinstance(message, dict) and isinstance(message.get("role"), str):
        _refuse_media(row, message)
        # Templates compare roles exactly, and print None or a list of parts as Python does.
        message = {key: value for key, value in message.items() if value is not None}
        message["role"] = fold(message["role"])
        if message["role"] not in _ROLES:
            notes.add(
                row.origin,
                f"a message's role is not one of {', '.join(_ROLES)}, and a chat template may "
                "skip it. Rename the role, unless this model knows it.",
            )
        if isinstance(message.get("content"), list):
            message["content"] = "".join(_part_text(row, part) for part in message["content"])
        if isinstance(message.get("content", "" if message.get("tool_calls") else None), str):
            return message
    raise DataError(
        f"{row.origin}: {message!r:.80} is not a message. Write each one like "
        '{"role": "user", "content": "..."}.'
    )


def _part_text(row: Row, part: Any) -> str:
    if isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return part["text"]
    raise DataError(
        f"{row.origin}: a message holds {part!r:.60}, but baton trains on text only. Remove the "
        'row, or keep only parts like {"type": "text", "text": "..."}.'
    )


def _refuse_media(row: Row, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if value is None or fold(str(name)) not in _MEDIA_COLUMNS:
            continue
        # Other text may be anything, such as the name of a container image.
        if isinstance(value, str) and not _MEDIA_LINK.search(value):
            continue
        if not hasattr(value, "__len__") or len(value):
            raise DataError(
                f"{row.origin}: the row has {name!r}, but baton trains on text only and the "
                "model would not see it. Remove such rows, or the column if prompts stand alone."
            )


def _tools(row: Row) -> list[dict[str, Any]] | None:
    tools = lookup(row, "tools")
    if isinstance(tools, str):
        tools = _parse(row.origin, "tools", tools) if tools.strip() else None
    if hasattr(tools, "tolist"):
        tools = tools.tolist()
    if tools is MISSING or tools is None:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise DataError(
            f"{row.origin}: tools must be a list of JSON schemas, but is {tools!r:.60}. Correct "
            "it, or rename the column if it is not meant for the chat template."
        )
    return tools or None


def _parse(origin: str, key: str, text: str) -> Any:
    """Parse a list kept as text: JSON, or the Python notation that pandas writes into a CSV."""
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
        f"{origin}: {key} should be a list in JSON, but {text!r:.60} is not valid JSON. Correct "
        "or remove the row."
    )
