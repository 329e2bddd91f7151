"""The tool parser: turns a sampled turn into an assistant's message, whatever the model wrote."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from baton.chat.harmony import has_channels
from baton.errors import AgentError, ConfigError, suggestion
from baton.reasoning import harmony_fields, leading_thought, open_thought, opened_by
from baton.records import Message
from baton.support.callables import is_user_code, load_callable
from baton.support.plugins import Parameters
from baton.tools.base import describe, tool_schema
from baton.tools.formats import FORMATS, Schemas, checked, malformed

logger = logging.getLogger(__name__)
_HEADER_TOKENS = 64  # enough of the context to hold the start of the turn
_GIVEN = ("text", "token_ids", "context_ids", "schemas", "tokenizer")
_QUESTION = "baton asks"
_CALL = {"name": "baton_probe", "arguments": {"city": "Oslo"}}
_CITY = {"type": "string", "description": "A city."}
_SCHEMA = tool_schema("baton_probe", "A probe.", {"properties": {"city": _CITY}})


class ToolParser:
    """Reads tool calls in a built-in format, the tokenizer's own, or with a user's function."""

    def __init__(self, tokenizer: Any, format: str) -> None:
        self._tokenizer = tokenizer
        self.doubt: str | None = None  # why `auto` may have guessed wrongly
        self._template: Any = None
        self.format = self._guessed() if format == "auto" else format
        self._read: Callable[..., Any] | None = self._by_transformers if self._template else None
        if not self._read and self.format not in FORMATS:
            self._read = _loaded(format)

    def _guessed(self) -> str:
        """The tokenizer's own format, or the one that reads a call which its template writes."""
        if has_channels(self._tokenizer):  # a response_template may know only one of its headers
            return "gpt-oss"
        template = getattr(self._tokenizer, "response_template", None)
        if isinstance(template, dict) and "tool_calls" in (template.get("fields") or {}):
            try:
                self._template = load_response_template(template)
            except ValueError as error:
                raise ConfigError(
                    f"transformers cannot read the tokenizer's response_template: {error}\n"
                    f"Upgrade it, or set tools.format to one of {', '.join(FORMATS)}."
                ) from None
            return "response_template"
        if turn := _written_call(self._tokenizer):
            # A sampled turn has neither the header before it nor the token that ends it.
            bare = turn.rpartition("<|end_header_id|>")[2].partition("<|eot_id|>")[0]
            bare = bare.rstrip().removesuffix(self._tokenizer.eos_token or "")
            for name, read in FORMATS.items():
                calls = read(bare, [_SCHEMA]).get("tool_calls", ())
                if [checked(call, bare) for call in calls] == [_CALL]:
                    return name
            self.doubt = (
                f"The chat template writes a tool call as {turn!r:.300}, which is no format that "
                "baton reads. Set tools.format to a function of yours, or to hermes if the prompt "
                "asks for such calls."
            )
        elif "<|tool_call_start|>" in self._tokenizer.get_added_vocab():
            return "lfm2"  # whose first templates leave it to `content` to hold the calls
        elif "tool\u2581call\u2581begin" in str(self._tokenizer.chat_template):
            return "deepseek_v3"  # whose first writes them beside null, which transformers drops
        return "hermes"

    @property
    def has_channels(self) -> bool:
        """Whether even a turn without tools has to be read, to tell its content."""
        return self.format == "gpt-oss"

    def parse(
        self,
        text: str,
        *,
        token_ids: Sequence[int],
        context_ids: Sequence[int],
        schemas: Schemas,
        call_prefix: str,
        before: str = "",
    ) -> Message:
        """The assistant's message. A call that cannot be read becomes one to `MALFORMED`.

        `before` is the turn's earlier text, if `text` goes on from it.
        """
        if self.doubt and schemas:
            logger.warning("%s Meanwhile baton looks for those.", self.doubt)
            self.doubt = None
        if self._read:
            given = (text, tuple(token_ids), tuple(context_ids), schemas, self._tokenizer)
            fields = self._by_others(self._read, dict(zip(_GIVEN, given, strict=True)))
        elif self.has_channels:
            fields = FORMATS[self.format](before + text, schemas)
            for name, earlier in harmony_fields(before).items():
                fields[name] = fields.get(name, "").removeprefix(earlier)
        else:
            # A call in the reasoning is only being considered.
            opened = open_thought(before) or opened_by(self._tail(context_ids))
            thought = leading_thought(text, opened)
            fields = FORMATS[self.format](text[len(thought) :], schemas)
            fields["content"] = thought + fields["content"]
        message = {"role": "assistant", **fields, "content": fields.get("content") or ""}
        if calls := message.pop("tool_calls", None):
            message["content"] = message["content"].rstrip()
            message["tool_calls"] = [
                {
                    "id": (not self._read and call.get("id")) or f"{call_prefix}{n}",
                    "type": "function",
                    "function": checked(call, text),
                }
                for n, call in enumerate(calls if isinstance(calls, list | tuple) else [calls])
            ]
        return message

    def _tail(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids[-_HEADER_TOKENS:])) if len(ids) else ""

    def _by_others(self, read: Callable[..., Any], given: dict[str, Any]) -> Message:
        text = given["text"]
        try:
            fields = read(**Parameters.of(read).bind(given))
        except Exception as error:  # which is how they say that a call is broken
            if not given["schemas"]:
                return {"content": text}
            return {"tool_calls": [malformed(text, describe(error).partition("\n")[0][:200])]}
        if not isinstance(fields, Mapping) or not isinstance(fields.get("content") or "", str):
            raise AgentError(
                f"tools.format is {self.format}, which gave {fields!r:.80}. It must give a dict "
                "with the text `content` and the list `tool_calls`."
            )
        return dict(fields)

    def _by_transformers(
        self, text: str, token_ids: Sequence[int], context_ids: Sequence[int], schemas: Schemas
    ) -> Message:
        # It reads all of a prefix in which it finds no start of a turn, and takes long over one.
        has_start = self._template.start_anchor_re.search(self._tail(context_ids))
        prefix = list(context_ids[-_HEADER_TOKENS:]) if has_start else []
        # The ids have the closing token, on which some templates end a call. They have more than
        # that where `text` was cut at a stop string.
        is_cut = len(self._tokenizer.decode(list(token_ids[:-1]))) > len(text)
        turn = text if is_cut or not token_ids else list(token_ids)
        fields = self._tokenizer.parse_response(turn, prefix=prefix, tools=list(schemas))
        last = self._tail(token_ids[-1:])
        if isinstance(fields.get("content"), str) and not text.endswith(last):
            fields["content"] = fields["content"].removesuffix(last)
        return fields


def _written_call(tokenizer: Any) -> str | None:
    """How the template writes the probe, from the question on. None if it writes no calls."""
    # Mistral's takes only the first id, and Kimi's prints the second in place of the name.
    ids, given = ("probe0001", f"functions.{_CALL['name']}:0"), _CALL["arguments"]
    written = None
    for call_id, arguments in product(ids, (given, json.dumps(given))):
        function = _CALL | {"arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        messages = [
            {"role": "user", "content": _QUESTION},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        with suppress(Exception):  # a template is the model's own program, and may refuse this
            whole = tokenizer.apply_chat_template(messages, tools=[_SCHEMA], tokenize=False)
            if "Oslo" in (turn := whole.rpartition(_QUESTION)[2]):
                if "baton_probe" in turn:
                    return turn
                written = turn
    return written


def _loaded(name: str) -> Callable[..., Any]:
    if not is_user_code(name):
        known = ["auto", *FORMATS]
        raise ConfigError(
            f"tools.format is {name}, which baton does not read.{suggestion(name, known)} Use one "
            f"of {', '.join(known)}, or a function of yours as file.py:name."
        )
    fn = load_callable(name, "tools.format")
    parameters = Parameters.of(fn)
    if (unknown := parameters.missing(_GIVEN)) or parameters.is_async:
        raise ConfigError(
            f"tools.format is {name}, which {f'takes {unknown}' if unknown else 'is async'}. "
            f"Make it a plain function that takes some of {', '.join(_GIVEN)}."
        )
    return fn
