"""The ids of what the model did not write: a conversation's start, and what joins its turns.

A template may rewrite a turn once another follows, as by dropping its reasoning. So a sampled turn
is never rendered. A marked stand-in is, and only what the template prints after it is taken.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

from baton.config import DataConfig
from baton.data.content import Content
from baton.data.rows import Notes
from baton.data.templates import Encoder
from baton.errors import AgentError, DataError
from baton.model import ModelSource
from baton.reasoning import opened_by
from baton.records import Message, Prompt, TokenIds

Tools = list[dict[str, Any]] | None

_MARK, _PROBE = "qzreplyqz", "qzprobeqz"  # survive any trimming and escaping
_TAIL_TOKENS = 48  # enough for any mark, a byte a token
_ORIGIN = "The agent's messages"


class Template:
    def __init__(self, config: DataConfig, source: ModelSource) -> None:
        self.source, tokenizer = source, source.tokenizer
        self._encoder = Encoder(config, tokenizer, Notes(), is_checked=True)
        self._variables: Mapping[str, Any] = {}
        self._stops = [text for id in source.stop_ids if (text := source.decode([id]))]
        self._added = {token.content for token in tokenizer.added_tokens_decoder.values()}

    def messages(self, prompt: Prompt) -> list[Message]:
        return self._encoder.chat(Content(prompt.origin, prompt.content, None, None, prompt.system))

    def of_row(self, prompt: Prompt) -> "Template":
        """With the row's own variables."""
        own = copy(self)
        own._variables = prompt.template_kwargs
        return own

    def open_thought(self, context: Sequence[int], prefill: str) -> str:
        """The mark of the thought in which a turn after these ids begins."""
        return opened_by(self.source.decode(context[-_TAIL_TOKENS:]), prefill)

    def start(self, messages: Sequence[Message], tools: Tools) -> TokenIds:
        """The prompt for the model's turn after `messages`."""
        if self._encoder.is_raw:
            return self._encoder.tokenize([_plain(messages)])[0]
        content = Content(_ORIGIN, "", tools, template_kwargs=self._variables)
        chat = self._encoder.with_readable_calls(content, list(messages))
        return self._encoder.tokenize([self._render(chat, tools, asks=True)])[0]

    def join(
        self, before: Sequence[Message], new: Sequence[Message], tools: Tools, last_id: int
    ) -> TokenIds:
        """What follows the model's turn that ends `before` with `last_id`, up to its next one."""
        is_closed = last_id in self.source.stop_ids
        if self._encoder.is_raw or not (is_closed or any(m["role"] != "assistant" for m in new)):
            return self._ids(_plain(new))  # the turn goes on
        if any(message["role"] not in ("user", "assistant") for message in new):
            self._check_shown(before, new, tools)
        text, is_terminated = self._after(before, new, tools)
        ids = self._ids(text)
        # The model has written the terminator itself.
        return ids[1:] if is_closed and (is_terminated or ids[:1] == (last_id,)) else ids

    def _after(
        self, before: Sequence[Message], new: Sequence[Message], tools: Tools
    ) -> tuple[str, bool]:
        """The text after the turn's own, and whether it begins with the turn's terminator."""
        start = [m for m in before[:1] if m["role"] == "system"]
        start.append({"role": "user", "content": "Hello"})
        plain = {"role": "assistant", "content": _MARK}

        def tail(*messages: Message, asks: bool) -> str:
            _, found, text = self._render([*start, *messages], tools, asks).rpartition(_MARK)
            if not found:
                raise AgentError(
                    "The chat template leaves out the model's earlier turns. Set "
                    "data.chat_template to one that prints every message."
                )
            return text

        def after(turn: Message) -> tuple[str, bool]:
            closing, whole = tail(turn, asks=False), tail(turn, *new, asks=True)
            place = min((closing.find(s) for s in self._stops if s in closing), default=None)
            body = closing[:place]
            if not whole.startswith(body):
                if turn is not plain:
                    raise AgentError("The stand-in's calls do not end where they did.")
                return whole, whole.startswith(tuple(self._stops))
            rest = whole[len(body) :]
            if place is None:  # turns end in plain text, or where the next one's header begins
                return tail(plain, asks=False) + rest, False
            return rest, rest.startswith(tuple(self._added))

        # Some templates print a tool's result only after a call, and look up its name there.
        # The stand-in has no text then, which Gemma 4's would print after the results.
        for calls in _marked_calls(before[-1]):
            with suppress(AgentError):
                return after(plain | {"content": "", "tool_calls": calls})
        return after(plain)

    def _check_shown(self, before: Sequence[Message], new: Sequence[Message], tools: Tools) -> None:
        """Jinja prints nothing for a role that it does not know, or does not expect there."""
        probes = [message | {"content": f"{n}{_PROBE}{n}"} for n, message in enumerate(new)]
        text = self._after(before, probes, tools)[0]
        for probe in probes:
            if probe["content"] not in text:
                raise AgentError(
                    f"The chat template leaves out a message with the role {probe['role']!r} after "
                    "the model's turn, so the model would not see it. Use the role 'user', or set "
                    "data.chat_template to one that prints it."
                )

    def _render(self, messages: Sequence[Message], tools: Tools, asks: bool) -> str:
        continues = (
            asks and messages[-1]["role"] == "assistant" and messages[-1]["content"] != _MARK
        )
        content = Content(_ORIGIN, "", tools, template_kwargs=self._variables)
        try:
            return self._encoder.render(
                content, list(messages), opens_turn=asks and not continues, continues=continues
            )
        except DataError as error:
            raise AgentError(str(error)) from None

    def _ids(self, text: str) -> TokenIds:
        """As within a text: at the start of one, some tokenizers put a space."""
        for lead in ("\n", *self._stops):
            own, whole = self._encoder.bare_ids([lead, lead + text])
            if whole[: len(own)] == own:
                return tuple(whole[len(own) :])
        return tuple(self._encoder.bare_ids([text])[0])


def _plain(messages: Sequence[Message]) -> str:
    return "".join(message["content"] for message in messages)


def _marked_calls(message: Message) -> list[list[dict[str, Any]]]:
    """The message's calls with a mark as their argument, in each spelling that templates take."""
    calls, marked = message.get("tool_calls") or [], {"text": _MARK}
    return [
        [call | {"function": call["function"] | {"arguments": arguments}} for call in some]
        for some in ([calls, calls[:1]] if calls else [])
        for arguments in (marked, json.dumps(marked))
    ]
