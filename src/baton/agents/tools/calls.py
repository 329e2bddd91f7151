"""One call as a message holds it, whether it could be read or not."""

import json
from collections.abc import Mapping
from typing import Any

from baton.agents.tools.results import printable

# A call that cannot be read is a call to this name, with the arguments `text` and `error`. It so
# passes through chat templates, JSON and an OpenAI client like any other.
MALFORMED = "malformed_call"
_MAX_DEPTH = 32  # templates and pydantic recurse into arguments

Call = dict[str, Any]  # {"name": str, "arguments": dict}


def malformed(text: str, error: str) -> Call:
    return {"name": MALFORMED, "arguments": {"text": printable(text), "error": printable(error)}}


def checked(call: Any, text: str) -> Call:
    """Return `call`, which was read from `text`, with a name and arguments that JSON can hold."""
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        call = call["function"]
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str) or not call["name"]:
        return malformed(text, 'it has no "name"')
    if "arguments" not in call and set(call) - {"name", "type", "id"}:
        return malformed(text, 'it has no "arguments"')
    arguments = call.get("arguments")
    if arguments is None or arguments == "":
        arguments = {}
    elif isinstance(arguments, str):  # as OpenAI's API gives them
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return malformed(text, "its arguments are not valid JSON")
    if not isinstance(arguments, dict):
        return malformed(text, "its arguments are not a JSON object")
    if _is_deeper(arguments, _MAX_DEPTH):
        return malformed(text, "its arguments are nested too deeply")
    clean = {"name": call["name"], "arguments": arguments}
    try:  # which also makes a copy, so that a tool cannot change the conversation
        return json.loads(json.dumps(clean, ensure_ascii=False, allow_nan=False).encode())
    except (ValueError, TypeError):
        return malformed(text, "it holds a value that is not valid JSON")


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(item, levels - 1) for item in items)
