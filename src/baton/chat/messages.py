"""Chat messages: what counts as one, their tool calls, and what goes to a template with them."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from types import MappingProxyType
from typing import Any, NamedTuple

from baton.errors import DataError
from baton.images import ImageRef
from baton.reasoning import THOUGHT_FIELDS
from baton.records import Message

Tools = list[dict[str, Any]] | None  # JSON schemas

NOT_A_MESSAGE = 'is not a message. Write each one like {"role": "user", "content": "..."}'
_LOSS_FLAGS = ("weight", "loss", "train", "training", "loss_mask")

log = logging.getLogger(__name__)


class Content(NamedTuple):
    """A prompt before templating, with all else that the template is given."""

    origin: str
    prompt: str | list[Message]
    tools: Tools
    reply: str | None = None  # the assistant turn that was taken off a finished conversation
    system: str | None = None
    template_kwargs: Mapping[str, Any] = MappingProxyType({})
    read: frozenset[str] = frozenset()  # the folded keys of the columns that it came from
    is_joined: bool = False  # whether `prompt` has more than its own column


class Notes:
    """Warnings about rows, gathered so that 100,000 like rows give one line."""

    def __init__(self) -> None:
        self._origins: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, origin: str, note: str) -> None:
        if self._origins[note][-1:] != [origin]:  # several turns of one row count once
            self._origins[note].append(origin)

    def warn(self, key: str, total: int) -> None:
        for note, origins in self._origins.items():
            log.warning(f"{key}: in {len(origins)} of {total} rows (first: {origins[0]}), {note}")


def is_message(given: Any) -> bool:
    """Whether a template can take it: a role, and text as content or tool calls in its place."""
    if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
        return False
    content = given.get("content")
    return isinstance(content, str) or (content is None and bool(given.get("tool_calls")))


def as_messages(prompt: str | list[Message]) -> list[Message]:
    """A new list, in which a string has become the user's message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def text_of(message: Message) -> str:
    """Without its images."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def parts_of(message: Message) -> list[dict[str, Any]]:
    """Its content, which baton keeps as a list of parts only where one of them is an image.

    Those are {"type": "text", "text": a string} and {"type": "image", "image": an `ImageRef`}.
    """
    content = message.get("content") or ""
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def images_of(*messages: Message) -> list[ImageRef]:
    lists = (content for each in messages if isinstance(content := each.get("content"), list))
    return [part["image"] for parts in lists for part in parts if "image" in part]


def thought_of(message: Message) -> str:
    """The reasoning that it holds beside its content."""
    texts = (message.get(name) for name in THOUGHT_FIELDS)
    return next((text for text in texts if text and isinstance(text, str)), "")


def in_every_spelling(message: Message) -> Message:
    """With its reasoning under each key that a template may read, and without unused keys.

    Templates ask only whether a key is there, and so would take an empty list for a call.
    """
    optional = ("tool_calls", *THOUGHT_FIELDS)
    used = {k: v for k, v in message.items() if k not in optional or v not in (None, [])}
    thought = thought_of(message)
    return used | {name: thought for name in THOUGHT_FIELDS if thought and not used.get(name)}


def is_trained(message: Message) -> bool:
    """Whether SFT learns from it: an assistant's turn that no flag takes out of the loss."""
    flags = (str(message.get(name)).strip().lower() for name in _LOSS_FLAGS)
    return message["role"] == "assistant" and not any(f in ("false", "0", "0.0") for f in flags)


def function_of(holder: dict[str, Any]) -> dict[str, Any]:
    """The function in a call or a tool's schema, with or without OpenAI's wrapper."""
    return holder["function"] if isinstance(holder.get("function"), dict) else holder


def calls_of(*messages: Message) -> list[dict[str, Any]]:
    """The functions that the messages call. They are not copies."""
    lists = [calls for message in messages if isinstance(calls := message.get("tool_calls"), list)]
    return [function_of(call) for calls in lists for call in calls if isinstance(call, dict)]


def check_calls_shown(origin: str, messages: list[Message], text: str) -> None:
    """Raise unless `text`, which a template made of `messages`, names each of their calls."""
    for call in calls_of(*messages):
        if str(call.get("name", "")) not in text:
            raise DataError(
                f"{origin}: an assistant turn calls {call['name']}, but the chat template "
                "leaves tool calls out. Set data.chat_template to one that prints them."
            )


def respelt_calls(message: Message, parse: bool, blank: str | None) -> Message:
    """`message` with its calls' arguments parsed or as JSON text, and `blank` for no content."""
    if not calls_of(message):
        return message
    message = deepcopy(message) | {"content": message.get("content") or blank}
    for call in calls_of(message):
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            if parse and not isinstance(call["arguments"], dict):
                call["arguments"] = json.loads(call["arguments"] or "{}")
            elif not parse and isinstance(call["arguments"], dict):
                call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
    return message
