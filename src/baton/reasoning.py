"""Tell a model's reasoning from its reply. This is the only place that knows their marks."""

import re
from typing import NamedTuple

_FINAL = "<|channel|>final"
# What opens a thought, and what closes it.
THOUGHTS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|content_thinking|>": "<|content_text|>",
    "to=self<|message|>": "<|eom|>",
    # Harmony, in which only the final channel is the reply.
    "<|channel|>analysis": _FINAL,
    "<|channel|>commentary": _FINAL,
}
_OPENERS = "|".join(map(re.escape, THOUGHTS))
_MARK = re.compile("|".join((_OPENERS, *map(re.escape, THOUGHTS.values()))))
_OPENER_AT_END = re.compile(rf"({_OPENERS})(?:thought|<\|message\|>)?\s*\Z")
# What those formats put around a reply.
_FRAME = re.compile(
    r"<\|(?:start|constrain)\|>[^<]*|<\|(?:message|end|return|end_message|(?:START|END)_RESPONSE"
    r"|(?:begin|end)_of_(?:solution|box))\|>"
)
_ANSWER_TAG = re.compile(r"<(/?)(?:final_)?answer>", re.IGNORECASE)


class ReplyText(NamedTuple):
    """A turn's reply, without its reasoning."""

    text: str
    is_whole: bool  # the model ended it, with the turn or with a closing tag


def reply_of(turn: str, ended: bool = True) -> ReplyText:
    """The text of `turn` outside its thoughts, or of its last answer tags if it has any.

    `ended` is false for a turn that was cut off.
    """
    text, start, tagged = _FRAME.sub("", _without_thoughts(turn)[0]), 0, ""
    is_open = False
    for tag in _ANSWER_TAG.finditer(text):
        if tag[1] and (is_open or not start):  # the prompt may have opened the first
            tagged = text[start : tag.start()].strip() or tagged
        start, is_open = tag.end(), not tag[1]
    if is_open and (rest := text[start:].strip()):
        return ReplyText(rest if ended else "", ended)
    return ReplyText(tagged, True) if tagged else ReplyText(text.strip(), ended)


def open_thought(said: str) -> str:
    """The mark of the thought that a turn's text leaves open, or ""."""
    return _without_thoughts(said)[1]


def opened_by(prompt: str, prefill: str = "") -> str:
    """The mark of the thought in which a response to `prompt` begins, or "".

    `prefill` is the assistant's text with which the prompt ends. Before that only a mark at the
    very end counts, since instructions name these marks too.
    """
    found = _OPENER_AT_END.search(prompt)
    return found[1] if found else open_thought(prefill)


def leading_mark(text: str) -> str:
    """The mark of the thought with which `text` begins, or ""."""
    found = re.match(rf"\s*({_OPENERS})", text)
    return found[1] if found else ""


def leading_thought(turn: str, prompt: str) -> str:
    """The closed thought with which `turn` begins, marks included. Harmony's parts stay apart."""
    closer = THOUGHTS.get(leading_mark(turn) or opened_by(prompt), _FINAL)
    return "".join(turn.partition(closer)[:2]) if closer != _FINAL and closer in turn else ""


def _without_thoughts(text: str) -> tuple[str, str]:
    """The rest of the text, and the mark of a thought that is never closed."""
    kept: list[str] = []
    start, opener = 0, ""
    for mark in _MARK.finditer(text):
        if opener:
            if mark[0] == THOUGHTS[opener]:
                start, opener = mark.end(), ""
        elif mark[0] in THOUGHTS:
            kept.append(text[start : mark.start()])
            opener = mark[0]
        elif start and not text[mark.end() : mark.end() + 100].strip():  # one too many, at the end
            kept.append(text[start : mark.start()])
            start = mark.end()
        else:  # all so far was a thought, which the prompt opened
            kept, start = [], mark.end()
    return "\n".join(kept if opener else [*kept, text[start:]]), opener
