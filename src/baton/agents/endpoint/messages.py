"""Messages between OpenAI's form and the one that chat templates take.

The two directions undo each other, so an episode recognises its own turn when a client sends it
back, and can go on from the sampled tokens.
"""

import json
from typing import Any

from baton.errors import AgentError
from baton.records import Message

_ROLES = ("system", "user", "assistant", "tool")
_SDK_FIELDS = ("annotations", "parsed")  # what the client's own classes add to a reply


def from_openai(sent: dict[str, Any], where: str) -> Message:
    """Normalise a client's message. `where` names it in errors."""
    message = {k: v for k, v in sent.items() if v is not None and k not in _SDK_FIELDS}
    role = message["role"] = "system" if sent.get("role") == "developer" else sent.get("role")
    if role == "function" or "function_call" in message:
        raise AgentError(f"{where} is a legacy function call. Use tool_calls and the role tool.")
    if role not in _ROLES:
        raise AgentError(f"{where} has the role {role!r:.80}. Use one of {', '.join(_ROLES)}.")
    if "audio" in message:
        raise AgentError(f"{where} has audio, but the model reads only text. Send text.")
    if role == "tool" and not isinstance(message.get("tool_call_id"), str):
        raise AgentError(f"{where} is a tool's result. Give it the tool_call_id of its call.")
    message["content"] = _text(message.get("content", ""), f"{where}.content")
    if calls := message.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list):
            raise AgentError(f"{where}.tool_calls must be a list, in an assistant's message.")
        message["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    return message


def to_openai(message: Message) -> dict[str, Any]:
    """The assistant's message as a response holds it."""
    sent = dict(message)
    if calls := sent.pop("tool_calls", None):
        sent["content"] = sent["content"] or None
        sent["tool_calls"] = [{**call, "function": _as_text(call["function"])} for call in calls]
    return sent


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise AgentError(f"{where} must be a string or a list of text parts.")
    texts = []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise AgentError(
                    f"{where}[{index}] is of type {kind:.80}, but the model reads only text. "
                    "Send text parts alone."
                )
            case _:
                raise AgentError(f'{where}[{index}] must be {{"type": "text", "text": "..."}}.')
    return "".join(texts)


def _call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"id": str(id_), "function": {"name": str(name), "arguments": str() | dict() as args}}:
            function = {"name": name, "arguments": _parsed(args) if isinstance(args, str) else args}
            return {"id": id_, "type": "function", "function": function}
    raise AgentError(f"{where} needs an id, and a function with a name and arguments as JSON text.")


def _parsed(text: str) -> dict[str, Any] | str:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return arguments if isinstance(arguments, dict) else text


def _as_text(function: dict[str, Any]) -> dict[str, Any]:
    if isinstance(function["arguments"], str):
        return function
    text = json.dumps(function["arguments"], ensure_ascii=False)
    # A model can write half of a surrogate pair, which a client can send back only as an escape.
    return {**function, "arguments": text.encode(errors="backslashreplace").decode()}
