"""A prompt and its response as the messages or the text that a reward reads."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from baton.records import Message, Prompt, Rollout


def response_messages(rollout: Rollout) -> list[Message]:
    """The messages after the prompt."""
    return list(rollout.messages) or [{"role": "assistant", "content": rollout.response}]


def as_chat(prompt: Prompt, messages: Sequence[Message]) -> list[Message]:
    """The whole conversation. `messages` are those after the prompt."""
    content, first = prompt.content, messages[0]
    chat = [{"role": "user", "content": content}] if isinstance(content, str) else content
    if chat[-1]["role"] == first["role"] == "assistant":  # the response goes on from it
        joined = (chat[-1].get("content") or "") + (first.get("content") or "")
        return [*chat[:-1], {**chat[-1], **first, "content": joined}, *messages[1:]]
    return [*chat, *messages]


def as_text(content: str | Sequence[Message], mark: str = "") -> str:
    """Roles are named where there are several messages. `mark` follows each role and "calls"."""
    if isinstance(content, str):
        return content
    if len(content) == 1:
        return _body(content[0], mark)
    return "\n\n".join(f"{each['role']}{mark}: {_body(each, mark)}" for each in content)


def escape_tokens(value: Any, tokens: re.Pattern[str]) -> Any:
    """Put a space into each of `tokens`, so that a tokenizer reads it as ordinary text.

    A response could otherwise end its turn and write the next. Dropping them would hide from the
    reader that the policy wrote them. `value` is text, or messages with text at any depth.
    """
    if isinstance(value, str):
        return tokens.sub(lambda found: f"{found[0][0]} {found[0][1:]}", value)
    if isinstance(value, Mapping):
        return {
            escape_tokens(key, tokens): escape_tokens(each, tokens) for key, each in value.items()
        }
    return (
        [escape_tokens(each, tokens) for each in value]
        if isinstance(value, list | tuple)
        else value
    )


def _body(message: Message, mark: str) -> str:
    lines = [str(message[key]) for key in ("reasoning_content", "content") if message.get(key)]
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        if not isinstance(arguments := function.get("arguments", {}), str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        lines.append(f"[calls{mark} {function.get('name')} with {arguments}]")
    return "\n".join(lines)
