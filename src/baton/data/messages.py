"""Reads a message in the layouts of OpenAI, ShareGPT and the usual SFT tools."""

import json
import re
from contextlib import suppress
from typing import Any

from baton.data.columns import fold
from baton.data.rows import Notes, Row
from baton.errors import DataError
from baton.records import Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_LOSS_FLAGS = ("weight", "loss", "train", "training", "loss_mask")
_MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "audios"}
_MEDIA_LINK = re.compile(
    r"^(data:|https?:|\[[^\]])|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|mov|avi|webm|wav|flac|ogg)$",
    re.IGNORECASE,
)


def read_message(row: Row, given: Any, notes: Notes) -> Message:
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
            message["tool_calls"] = _decoded(row, calls) if calls.strip() else []
        if isinstance(message.get("content"), list):
            message["content"] = "".join(_part_text(row, part) for part in message["content"])
        if isinstance(message.get("content", "" if message.get("tool_calls") else None), str):
            return message
    raise DataError(
        f"{row.origin}: {given!r:.80} is not a message. Write each one like "
        '{"role": "user", "content": "..."}.'
    )


def is_trained(message: Message) -> bool:
    """Whether SFT learns from it: an assistant's turn that no flag takes out of the loss."""
    flags = (str(message.get(name)).strip().lower() for name in _LOSS_FLAGS)
    return message["role"] == "assistant" and not any(f in ("false", "0", "0.0") for f in flags)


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


def _from_sharegpt(row: Row, turn: Message) -> Message:
    speaker, text = fold(turn.pop("from")), turn.pop("value", turn.get("content"))
    if speaker != "function_call":
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": text, **turn}
    calls = _decoded(row, text) if isinstance(text, str) else [text]
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": call} for call in calls],
        **turn,
    }


def _decoded(row: Row, text: str) -> list[Any]:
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
