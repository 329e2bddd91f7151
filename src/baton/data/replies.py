"""Finds the text that a model would have to write for an assistant turn, under any template."""

import re

from baton.data.calls import check_shown
from baton.data.content import Content
from baton.data.rows import Notes
from baton.data.templates import Encoder
from baton.errors import DataError
from baton.records import Message

_BEFORE, _REPLY = "qzbeforeqz", "qzreplyqz"  # stand for contents, and survive any trimming
_EMPTY_BLOCK = re.compile(r"\s*<[^<>]+>\w*\s*<[^<>]+>\s*")
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "thinking")


class Replies:
    def __init__(self, encoder: Encoder, notes: Notes) -> None:
        self._encoder, self._notes = encoder, notes

    def split(self, content: Content, chat: list[Message]) -> tuple[str, str]:
        """The prompt for the last turn of `chat`, and that turn with the template's ending.

        A template may rewrite a turn once another follows, so each is rendered as the last.
        """
        prompt = self._encoder.render(content, chat[:-1], opens_turn=True)
        whole = self._encoder.render(content, chat, opens_turn=False)
        message, reply = chat[-1], whole[len(prompt) :]
        if not (whole.startswith(prompt) and _holds(reply, text_of(message))):
            reply = self._by_marks(content, chat, prompt, whole)
        self._check_shown(content.origin, message, prompt, reply)
        return prompt, reply

    def _by_marks(self, content: Content, chat: list[Message], prompt: str, whole: str) -> str:
        """For a template that drops part of the reply, or whose prompt does not begin `whole`."""
        *earlier, before, message = chat

        def render(*last: Message, opens_turn: bool = False) -> str:
            return self._encoder.render(content, [*earlier, *last], opens_turn=opens_turn)

        marked, text = message | {"content": _REPLY}, text_of(message)
        head, found, tail = render(before, marked).partition(_REPLY)
        # What stands between two contents shows where a prompt ends, whatever moves further up.
        before = before | {"content": _BEFORE}
        _, in_prompt, opening = render(before, opens_turn=True).rpartition(_BEFORE)
        _, in_whole, turn = render(before, marked).rpartition(_BEFORE)
        lead = turn.partition(_REPLY)[0] if found else ""
        shown = whole.removeprefix(head).removesuffix(tail)
        is_cut = _holds(text, shown) and not _holds(shown, text)  # as when reasoning is stripped
        if not (found and is_cut and text) and whole.startswith(prompt):
            return whole[len(prompt) :]
        if in_prompt and in_whole:
            if not (found and text):
                turn = turn.replace(_REPLY, "")
            elif is_cut:
                turn = lead + text + tail
            else:  # the template may have changed its lead for this reply
                turn = whole[len(head) - len(lead) :]
            if (reply := _after(turn, opening)) is not None:
                return reply
            # A prompt may add an empty thought, which the template never prints in a past turn.
            plain = render(before, {"role": "assistant", "content": _REPLY})
            header = plain.rpartition(_BEFORE)[2].partition(_REPLY)[0]
            is_shared = opening.startswith(header) and turn.startswith(header)
            if is_shared and _EMPTY_BLOCK.fullmatch(opening[len(header) :]):
                return turn[len(header) :]
        raise DataError(
            f"{content.origin}: the chat template asks for a reply with {prompt[-60:]!r}, but "
            f"writes this one as {(turn if in_whole else whole)[:120]!r}, so the model could not "
            "generate it. Begin the reply as the prompt does (such as with <think>), or change "
            "the prompt with data.template_kwargs or data.chat_template."
        )

    def _check_shown(self, origin: str, message: Message, prompt: str, reply: str) -> None:
        check_shown(origin, [message], reply)
        if reply.count("</think>") > text_of(message).count("</think>") > 0:
            self._notes.add(
                origin,
                "the chat template puts an empty thought before a reply that has its own. Move "
                "that from the content to the message's reasoning_content.",
            )
        shown = prompt[-100:] + reply  # a prompt may hold the reply's start, such as <think>
        for field in _TEXT_FIELDS:
            if isinstance(text := message.get(field), str) and not _holds(shown, text):
                self._notes.add(
                    origin,
                    f"an assistant turn's {field} is not trained on as written, because the chat "
                    "template drops or changes it. Set data.chat_template to one that prints it.",
                )


def text_of(message: Message) -> str:
    return message.get("content") or ""


def _holds(text: str, part: str) -> bool:
    """Templates trim and re-space what they print."""
    return part in text or "".join(part.split()) in "".join(text.split())


def _after(text: str, opening: str) -> str | None:
    """What follows `opening` in `text`, where they may differ in white space."""
    if text.startswith(opening):
        return text[len(opening) :]
    for character in "".join(opening.split()):
        text = text.lstrip()
        if not text.startswith(character):
            return None
        text = text[1:]
    return text.lstrip() if opening[-1:].isspace() else text
