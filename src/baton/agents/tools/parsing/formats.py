"""The ways in which models write their calls. Each turns a turn's text into a message's fields."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from baton.agents.tools.calls import Call, checked, malformed
from baton.agents.tools.parsing import bodies
from baton.agents.tools.parsing.bodies import Schemas
from baton.records import Message

Body = Callable[[str, Schemas], list[Call]]


@dataclass(frozen=True, slots=True)
class Marked:
    """Calls that stand between two marks, given as patterns."""

    start: str
    end: str | None  # None: a call runs to the next one
    body: Body

    def __call__(self, text: str, schemas: Schemas) -> Message:
        start, either = (
            re.compile(self.start),
            re.compile(f"{self.start}|(?P<end>{self.end or '(?!)'})"),
        )
        outside, calls, position = [], [], 0
        while opening := start.search(text, position):
            outside.append(text[position : opening.start()])
            closing = either.search(text, self._past_json(text, opening.end()))
            stop = closing.start() if closing else len(text)
            is_closed = bool(closing and closing["end"])
            position = closing.end() if closing and is_closed else stop
            body = text[opening.end() : stop]
            if is_closed or self.end is None:
                calls += _read(self.body, body, schemas)
            else:
                calls.append(malformed(body, "its closing tag is missing"))
        return {"content": "".join(outside) + text[position:], "tool_calls": calls}

    def _past_json(self, text: str, position: int) -> int:
        """A string in the arguments may hold the marks themselves."""
        if match := re.compile(r"(?:[\w.-]*\[ARGS\])?\s*(?=\{)").match(text, position):
            with suppress(ValueError, RecursionError):
                return json.JSONDecoder().raw_decode(text, match.end())[1]
        return position


def _read(reader: Body, body: str, schemas: Schemas) -> list[Call]:
    try:
        return [checked(call, body) for call in reader(body, schemas)]
    except ValueError as error:
        return [malformed(body, str(error))]


def llama3_json(text: str, schemas: Schemas) -> Message:
    """The whole turn is the call, so it must be told from an answer in JSON."""
    before, tag, body = text.partition("<|python_tag|>")
    if not tag:
        before, body = "", text
        is_call = re.match(r'\s*\{\s*"(name|type)"\s*:', text) and re.search(
            r'"(parameters|arguments)"\s*:', text
        )
        if not (is_call and schemas):
            return {"content": text}

    def reader(body: str, schemas: Schemas) -> list[Call]:
        call = bodies.from_json(body)  # one only: Llama's templates refuse more
        if isinstance(call, dict) and "parameters" in call:
            call["arguments"] = call.pop("parameters")
        return [call]

    return {"content": before, "tool_calls": _read(reader, body, schemas)}


def gpt_oss(text: str, schemas: Schemas) -> Message:
    """A turn is several messages, each with a channel. Its template refuses them in `content`."""
    thoughts, said, calls = [], [], []
    for part in re.split(r"<\|(?:end|call|return)\|>", text):
        header, found, body = part.partition("<|message|>")
        if recipient := re.search(r"\bto=(?:functions\.)?([^\s<]+)", header if found else ""):
            try:
                call = {"name": recipient[1], "arguments": bodies.from_json(body)}
                calls.append(checked(call, body))
            except ValueError as error:
                calls.append(malformed(body, str(error)))
        elif "<|channel|>analysis" in header:
            thoughts.append(body)
        else:
            said.append(body if found else part)
    if calls:  # beside a call, the template takes thoughts or content, not both
        thoughts, said = thoughts + said, []
    thinking, content = (
        re.sub(r"<\|(channel|message)\|>", "", "\n".join(filter(None, texts)))
        for texts in (thoughts, said)
    )
    return {"content": content, "tool_calls": calls} | ({"thinking": thinking} if thinking else {})


_DSML = r"\uff5cDSML\uff5c(?:tool_| )calls>"
# The names are verl's, and vLLM's for the last two.
FORMATS: dict[str, Callable[[str, Schemas], Message]] = {
    "hermes": Marked("<tool_call>", "</tool_call>", bodies.hermes),
    "qwen3_coder": Marked("<tool_call>", "</tool_call>", bodies.functions),
    "glm": Marked("<tool_call>", "</tool_call>", bodies.glm),
    "seed": Marked("<seed:tool_call>", "</seed:tool_call>", bodies.functions),
    "minimax": Marked("<minimax:tool_call>", "</minimax:tool_call>", bodies.invokes),
    "deepseek_v4": Marked(f"<{_DSML}", f"</{_DSML}", bodies.invokes),
    "gemma4": Marked(r"<\|tool_call>", r"<tool_call\|>", bodies.gemma),
    "gpt-oss": gpt_oss,
    "mistral": Marked(r"\[TOOL_CALLS\]", None, bodies.mistral),
    "llama3_json": llama3_json,
}
