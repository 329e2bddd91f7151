"""Turns a conversation's assistant turns into the ids that sampling would see and give."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from baton.data.content import Content
from baton.data.messages import is_trained
from baton.data.replies import Replies, text_of
from baton.data.rows import Notes
from baton.data.templates import Encoder
from baton.errors import ConfigError, DataError
from baton.records import TokenIds


class Turn(NamedTuple):
    prompt_ids: TokenIds
    reply_ids: TokenIds  # up to and with the id at which sampling stops


class Turns:
    def __init__(
        self, encoder: Encoder, tokenizer: Any, stop_ids: frozenset[int], notes: Notes
    ) -> None:
        if not stop_ids:
            raise ConfigError(
                "The model names no end-of-sequence id, so it could not learn to end a reply. "
                "Save its tokenizer with an eos_token."
            )
        self._encoder, self._tokenizer, self._notes = encoder, tokenizer, notes
        self._replies, self._stop_ids = Replies(encoder, notes), stop_ids
        self._eos = min(stop_ids) if tokenizer.eos_token_id is None else tokenizer.eos_token_id

    def last_first(self, content: Content) -> Iterator[Turn]:
        """The last turn comes first, so that a row that is too long costs one."""
        encoder, origin = self._encoder, content.origin
        if encoder.is_raw:
            prompt, text = encoder.raw_text(content), content.reply or ""
            yield self._turn(origin, prompt, text, text)
            return
        encoder.note_unread_tools(content)
        chat = encoder.with_readable_calls(content, encoder.chat(content))
        for end in range(len(chat), 1, -1):
            message = chat[end - 1]
            if is_trained(message):
                prompt, reply = self._replies.split(content, chat[:end])
                yield self._turn(origin, prompt, reply, text_of(message))

    def of_text(self, origin: str, text: str) -> Turn:
        """A text that is learnt whole, from its second token on. No template applies."""
        ids = self._encoder.tokenize_raw(text)
        closed = self._encoder.tokenize_raw(text.rstrip())
        ids = closed if closed and closed[-1] in self._stop_ids else (*ids, self._eos)
        if len(ids) < 2:
            raise DataError(f"{origin}: the text gives no tokens to learn. Remove the row.")
        return Turn(ids[:1], ids[1:])

    def _turn(self, origin: str, prompt: str, reply: str, text: str) -> Turn:
        """`reply` is the turn's own `text` with what the template puts around it."""
        prompt_ids, ids = self._ids(origin, prompt, reply)
        stops = [place for place, token in enumerate(ids) if token in self._stop_ids]
        inner = self._stops_within(origin, text) if stops and stops != [len(ids) - 1] else 0
        if len(stops) > inner:
            return Turn(prompt_ids, ids[: stops[inner] + 1])
        if not self._encoder.is_raw:
            tag = re.search(r"<[^<>]+>$", reply.rstrip()[-40:])
            ending = tag[0] if tag and not text.rstrip().endswith(tag[0]) else "plain text"
            self._notes.add(
                origin,
                f"the chat template ends a turn with {ending}, at which "
                f"sampling would not stop, so {self._text([self._eos])} is trained after it. If "
                "the template has a closing token, add its id to eos_token_id in the model's "
                "generation_config.json.",
            )
            prompt_ids, ids = self._ids(origin, prompt, reply.rstrip())
        return Turn(prompt_ids, (*ids, self._eos))

    def _ids(self, origin: str, prompt: str, reply: str) -> tuple[TokenIds, TokenIds]:
        prompt_ids, whole = self._encoder.tokenize([prompt, prompt + reply])
        if not prompt_ids:
            raise DataError(
                f"{origin}: the prompt gives no tokens. Check the row, the tokenizer and the chat "
                "template."
            )
        if whole[: len(prompt_ids)] == prompt_ids:
            return prompt_ids, whole[len(prompt_ids) :]
        # A token spans the boundary, which no sampled one can. On its own, the reply would get
        # the space that some tokenizers put before a text, so it is also tried after a new line.
        alone, line, after = self._encoder.bare_ids([reply, "\n", "\n" + reply])
        is_exact = self._text([*prompt_ids, *alone]) == self._text(list(whole))
        if not is_exact and after[: len(line)] == line:
            return prompt_ids, tuple(after[len(line) :])
        return prompt_ids, tuple(alone)

    def _stops_within(self, origin: str, text: str) -> int:
        """Those that the text spells out. One at its very end closes the turn, and is not one."""
        ids = self._encoder.bare_ids([text.rstrip()])[0]
        count = sum(token in self._stop_ids for token in ids[:-1])
        if count:
            self._notes.add(
                origin,
                "a reply spells out an end-of-sequence token, at which sampling would stop early. "
                "All of the reply is trained on.",
            )
        return count

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
