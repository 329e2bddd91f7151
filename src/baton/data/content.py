"""A row's prompt as checked text or messages, with its tools and its template's variables.

Messages may be in the layouts of OpenAI, ShareGPT and the usual SFT tools.
"""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from baton.chat.messages import (
    NOT_A_MESSAGE,
    Content,
    Notes,
    Tools,
    as_messages,
    calls_of,
    function_of,
    images_of,
    is_message,
    text_of,
)
from baton.data.columns import TEMPLATE, Columns, Row, fold, folded, is_blank
from baton.data.images import with_images
from baton.data.layouts import Cells, whole_task
from baton.data.limits import check_limits
from baton.errors import DataError
from baton.images import read_image, read_parts
from baton.records import Message

MAX_PROMPT_CHARS = 2_000_000

_MESSAGES_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_BY_ASSISTANT = re.compile(r"""["'](role|from)["']\s*:\s*["'](assistant|gpt)["']""")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_MEDIA_COLUMNS = {"video", "videos", "audio", "audios"}
_MEDIA_LINK = re.compile(
    r"^(data:|https?:|\[[^\]])|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|mov|avi|webm|wav|flac|ogg)$",
    re.IGNORECASE,
)


def read_content(row: Row, columns: Columns, notes: Notes) -> Content:
    """A row's prompt to sample from."""
    key, value = columns.prompt(row)
    content = with_images(row, read_whole(row, columns, key, value, notes))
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
    taken = {key, columns.own_answer_key, *columns.in_template}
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


def unpack(row: Row, key: str, value: Any) -> Any:
    """A list that was kept as text or as an array, as a list. Any other value stays."""
    if isinstance(value, str) and (
        _MESSAGES_TEXT.match(value)
        or (key in ("messages", "conversations") and value.lstrip().startswith("["))
    ):
        return _parse(row.origin, key, value)
    return value.tolist() if hasattr(value, "tolist") else value  # as pandas gives list columns


def unpack_reply(row: Row, key: str, value: Any) -> Any:
    """As `unpack`, also for the assistant's one message."""
    is_text = isinstance(value, str) and value.rstrip().endswith("}")
    is_message = is_text and _MESSAGES_TEXT.match(f"[{value}") and _BY_ASSISTANT.search(value)
    return unpack(row, key, f"[{value}]" if is_message else value)


def refuse_media(row: Row, fields: dict[str, Any]) -> None:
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


def _check_length(origin: str, key: str, prompt: str | list[Message]) -> None:
    texts = [text_of(message) for message in as_messages(prompt)]
    if not (any(map(str.strip, texts)) or images_of(*as_messages(prompt))):
        raise DataError(f"{origin}: the prompt ({key}) is empty. Fill it in or remove the row.")
    if sum(map(len, texts)) > MAX_PROMPT_CHARS:
        raise DataError(
            f"{origin}: the prompt has more than {MAX_PROMPT_CHARS:,} characters, which is the "
            "limit. Shorten it or remove the row."
        )


def _system(cells: Cells, taken: set[str], prompt: str | list[Message]) -> tuple[str, str | None]:
    """The column's key, and its text unless the prompt begins with that already."""
    for name in _SYSTEM_KEYS:
        if name not in taken and isinstance(text := cells.get(name), str) and text.strip():
            first = text_of(as_messages(prompt)[0])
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


def _tools(origin: str, cells: Cells) -> tuple[str, Tools]:
    if tools := _decoded(origin, cells, "tools"):
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise DataError(
                f"{origin}: tools must be a list of JSON schemas, but is {tools!r:.60}. "
                "Correct it, or rename the column if it is not meant for the chat template."
            )
        return "tools", _typed_schema(tools)
    # OpenAI's older name, which rows of other kinds use for other things.
    functions = cells.get(key := "functions" if "functions" in cells else "function")
    if not isinstance(functions, str) or re.match(r"\s*\[\s*\{", functions):
        functions = _decoded(origin, cells, key)
    if isinstance(functions, list) and functions and all(map(_is_schema, functions)):
        wrapped = [f if "function" in f else {"type": "function", "function": f} for f in functions]
        return key, _typed_schema(wrapped)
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


def read_messages(row: Row, given: Any, tools: Tools, notes: Notes) -> list[Message]:
    """Checked messages, with whole numbers as integers where a tool's schema asks for those.

    Parquet has one type for a name in all rows, so 3 becomes 3.0 beside another row's 2.5.
    """
    chat = [_read_message(row, message, notes) for message in given]
    if tools and calls_of(*chat):
        schemas = {str(f.get("name")): f.get("parameters") for f in map(function_of, tools)}
        for call in calls_of(*(chat := deepcopy(chat))):
            if "arguments" in call:
                schema = schemas.get(str(call.get("name")))
                call["arguments"] = _typed(call["arguments"], schema, schema)
    return chat


def _read_message(row: Row, given: Any, notes: Notes) -> Message:
    # Templates compare roles exactly, and print None or a list of parts as Python does.
    message = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(row, message)
    if isinstance(message.get("role"), str):
        refuse_media(row, message)
        message["role"] = "tool" if (role := fold(message["role"])) == "function" else role
        if message["role"] not in _ROLES:
            notes.add(
                row.origin,
                f"a message's role is not one of {', '.join(_ROLES)}, and a chat template may "
                "skip it. Rename the role, unless this model knows it.",
            )
        if call := message.pop("function_call", None):  # OpenAI's older form
            message.setdefault("tool_calls", [{"type": "function", "function": call}])
        if isinstance(calls := message.get("tool_calls"), str):
            message["tool_calls"] = _parse_calls(row, calls) if calls.strip() else []
        if isinstance(message.get("content"), list):
            message["content"] = read_parts(
                message["content"], row.origin, lambda each: each and read_image(each, row.origin)
            )
    if not (is_message(message) or ("role" in message and images_of(message))):
        raise DataError(f"{row.origin}: {given!r:.80} {NOT_A_MESSAGE}.")
    return message


def _from_sharegpt(row: Row, turn: Message) -> Message:
    speaker, text = fold(turn.pop("from")), turn.pop("value", turn.get("content"))
    if speaker != "function_call":
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": text, **turn}
    calls = _parse_calls(row, text) if isinstance(text, str) else [text]
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": call} for call in calls],
        **turn,
    }


def _parse_calls(row: Row, text: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        calls = json.loads(text)
        return calls if isinstance(calls, list) else [calls]
    raise DataError(f"{row.origin}: the tool call {text!r:.60} is not valid JSON. Correct it.")


def _part_text(row: Row, part: Any) -> str:
    if isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return part["text"]
    raise DataError(
        f"{row.origin}: a message holds {part!r:.60}, but baton trains on text only. Remove the "
        'row, or keep only parts like {"type": "text", "text": "..."}.'
    )


def _typed_schema(schema: Any) -> Any:
    """A schema with its own whole numbers as integers, such as an integer's default."""
    if isinstance(schema, list):
        return list(map(_typed_schema, schema))
    if not isinstance(schema, dict):
        return schema
    if _types(schema) & {"integer", "number"} == {"integer"}:
        whole = {"type": "integer", "items": {"type": "integer"}}
        return {key: _typed(value, whole, whole) for key, value in schema.items()}
    return {key: _typed_schema(value) for key, value in schema.items()}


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
